"""Compiles CUDA source with the NVRTC library that `jax[cuda]` brings, and keeps the results on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import pathlib
from collections.abc import Iterator

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime.cache import cached

HEADERS = pathlib.Path(__file__).with_name("kernel")


@functools.cache
def library() -> ctypes.CDLL:
    """NVRTC, of the same major version as JAX's CUDA plugin.

    Raises:
        Unfit: if it is not installed.
    """
    for path in _places():
        with contextlib.suppress(OSError):
            # NVRTC opens this companion by its bare name, which is found only if it is already loaded.
            for companion in path.parent.glob("libnvrtc-builtins.so.*") if path.is_absolute() else ():
                ctypes.CDLL(str(companion))
            return ctypes.CDLL(str(path))
    raise Unfit('NVRTC is not installed; it comes with `pip install "jax[cuda13]"` or "jax[cuda12]"')


@functools.lru_cache(maxsize=64)
def cubin_of(source: str, architecture: int) -> bytes:
    """Machine code for the source: from the cache folder, if it is there and whole."""
    key = source, _headers(), architecture, _version()
    return cached("cuda", key, lambda: compile_source(source, architecture)[0])


def compile_source(source: str, architecture: int) -> tuple[bytes, str]:
    """The machine code, and the compiler's report of registers and spills.

    Raises:
        Unfit: with the compiler's message, if it fails.
    """
    nvrtc, program = library(), ctypes.c_void_p()
    names, texts = zip(*_headers(), strict=True)
    options = (f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--ptxas-options=-v", "--diag-suppress=177,550")
    error = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"loop.cu", len(names), _strings(texts), _strings(names)
    )
    if error:
        raise Unfit(f"NVRTC could not start (error {error})")
    try:
        error = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        report = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if error:
            raise Unfit(f"NVRTC could not compile the kernel for sm_{architecture}: {report}")
        return _fetch(program, "CUBIN"), report
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _places() -> Iterator[pathlib.Path]:
    wheels = importlib.util.find_spec("nvidia")
    roots = [pathlib.Path(root) for root in (wheels and wheels.submodule_search_locations) or ()]
    plugins = [major for major in (13, 12) if importlib.util.find_spec(f"jax_cuda{major}_plugin")]
    for major in plugins or (13, 12):
        yield from (path for root in roots for path in root.glob(f"*/lib/libnvrtc.so.{major}"))
        yield pathlib.Path(f"libnvrtc.so.{major}")


@functools.cache
def _headers() -> tuple[tuple[str, str], ...]:
    return tuple((path.name, path.read_text(encoding="utf-8")) for path in sorted(HEADERS.glob("*.cuh")))


def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _strings(texts: tuple[str, ...]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw

"""Turns C source into a shared library, with the first compiler that works: `$CC`, `cc`, or the `ziglang` package's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import os
import pathlib
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator

from funcrnn.engine.runtime import cache
from funcrnn.engine.runtime.loader import CompilerError, Library

__all__ = ["Compiler", "CompilerError", "find"]

# The generator has done most of an optimiser's work. It also says where a product and a sum may round once.
# GCC clears the wide registers on return only with the second flag.
_FLAGS = ("-O1", "-fexpensive-optimizations", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-w")
# Zig would turn -O1 into -O2, keep a frame pointer, and add debugging information.
_ZIG_FLAGS = ("-Xclang", "-O1", "-fomit-frame-pointer", "-g0", "-s")
_NATIVE = (("-march=native",), ("-mcpu=native",), ())
_INEXACT = ("FAST_MATH", "FINITE_MATH_ONLY", "ASSOCIATIVE_MATH", "RECIPROCAL_MATH", "NO_SIGNED_ZEROS")
# In seconds. Zig's first library on Windows includes building a C runtime, which took 45 s on one core of a Zen 5.
_PATIENCE, _PATIENCE_AT_FIRST = 120, 600
_LONGEST_MESSAGE = 400

# It needs what generated code needs: the headers, vectors, the maths library, an assembler and a linker.
_TRIAL = """\
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#if !defined(__clang__) && __GNUC__ < 9
#error "GCC 9 or later is needed"
#elif !defined(__clang__) && defined(_WIN32)
#error "GCC cannot align vectors on the stack of Windows"
#endif
typedef float reals __attribute__((vector_size(16)));
typedef int32_t integers __attribute__((vector_size(16)));
void funcrnn_trial(reals *a, const integers *b) {
  *a = __builtin_convertvector(*b, reals) * cbrtf((*a)[0]);
}
"""


@dataclasses.dataclass(frozen=True)
class Compiler:
    """`macros` are those that it predefines, which name its version and the processor's features."""

    command: tuple[str, ...]
    macros: str = dataclasses.field(repr=False)

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros

    @property
    def vector_bytes(self) -> int:
        return 64 if self.defines("__AVX512VL__") else 32 if self.defines("__AVX2__") else 16

    @property
    def registers(self) -> int:
        return 32 if self.defines("__AVX512VL__") or self.defines("__aarch64__") else 16

    def library(self, source: str) -> bytes:
        return cache.cached("c", (source, self.command, self.macros), lambda: _build(self.command, source, _PATIENCE))


def find() -> Compiler:
    """Raises `CompilerError`, which says what is wrong with each compiler, if none works."""
    found = _first_that_works(os.environ.get("CC", ""), os.environ.get("PATH", ""))
    if isinstance(found, str):
        raise CompilerError(found)
    return found


def zig_command(target: str | None = None) -> list[str]:
    """The compiler of the `ziglang` package. With a target named, it uses its own headers and no tool of the system."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise CompilerError("the ziglang package is not installed; `pip install ziglang` brings a C compiler")
    # `python -m ziglang` only starts this program, so Python's own start is saved where it is in its usual place.
    program = pathlib.Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
    if not program.is_file():
        return [sys.executable, "-m", "ziglang", "cc"]
    target = target or _zig_target()
    # Zig would spend 3 s on its support library, which only Windows needs.
    support = [] if "windows" in target else ["-rtlib=none"]
    return [str(program), "cc", f"--target={target}", *_ZIG_FLAGS, *support]


def _zig_target() -> str:
    library, version = platform.libc_ver() if sys.platform == "linux" else ("", "")
    if library == "glibc":  # 2.27 brought faster maths, and nothing later is of use
        return f"native-linux-gnu.2.{min(int(version.split('.')[1]), 27)}"
    return {"darwin": "native-macos.11.0", "win32": "native-windows-gnu"}.get(sys.platform, "native")


@functools.cache
def _first_that_works(named: str, path: str) -> Compiler | str:
    reasons: list[str] = []
    for candidate in _candidates(named, path):
        try:
            compiler = candidate()
            _try_out(compiler, path)
        except CompilerError as error:
            reasons.append(str(error))
            continue
        if named and reasons:
            warnings.warn(f"funcrnn uses {compiler.command[0]} in place of CC: {reasons[0]}", stacklevel=1)
        return compiler
    return "; and ".join(reasons)


def _candidates(named: str, path: str) -> Iterator[Callable[[], Compiler]]:
    if named:
        yield lambda: _named(named)
    if _has_cc(path):
        yield lambda: _described(["cc"], [])
    yield lambda: _described(zig_command(), [])


def _has_cc(path: str) -> bool:
    found = shutil.which("cc", path=path)
    if sys.platform == "darwin" and found == "/usr/bin/cc":
        # Without the developer tools, this one opens a window that offers to install them.
        return subprocess.run(["/usr/bin/xcode-select", "--print-path"], capture_output=True).returncode == 0
    return found is not None


def _named(command: str) -> Compiler:
    try:
        # A backslash is part of a path on Windows, and no escape.
        words = shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command) or ["cc"]
    except ValueError as error:
        raise CompilerError(f"CC={command!r} is not a command: {error}") from None
    first_flag = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    return _described(words[:first_flag], words[first_flag:])


def _described(program: list[str], flags: list[str]) -> Compiler:
    """Finds the flag that asks for this processor's instructions. The user's flags come last, so that they win."""
    failures = []
    for native in _NATIVE:
        command = (*program, *_FLAGS, *native, *flags)
        try:
            macros = _macros(command)
        except CompilerError as error:
            failures.append(error)
            continue
        if any(f"#define __{name}__ 1" in macros for name in _INEXACT):
            raise CompilerError("CC turns on -ffast-math or a part of it, which changes results; leave that flag out")
        if "#define __GNUC__ " not in macros:
            raise CompilerError(f"{program[0]!r} is neither GCC nor Clang")
        return Compiler(command, macros)
    raise failures[-1]


def _macros(command: tuple[str, ...]) -> str:
    with _workplace() as folder:
        (empty := pathlib.Path(folder, "empty.c")).touch()
        printed = _run((*command, "-dM", "-E", str(empty)), folder, _PATIENCE)
    return "\n".join(sorted(printed.splitlines()))


def _try_out(compiler: Compiler, path: str) -> None:
    """Raises `CompilerError` unless it builds a library that loads. `path` is where it finds its linker."""
    key = _TRIAL, compiler.command, compiler.macros, path, shutil.which(compiler.command[0], path=path)
    content = cache.cached("trials", key, lambda: _build(compiler.command, _TRIAL, _PATIENCE_AT_FIRST))
    Library(content).function("funcrnn_trial")


def _build(command: tuple[str, ...], source: str, patience: int) -> bytes:
    with _workplace() as folder:
        code, library = pathlib.Path(folder, "loop.c"), pathlib.Path(folder, "loop.so")
        code.write_text(source, "ascii")
        _run((*command, "-shared", "-fPIC", str(code), "-o", str(library), "-lm"), folder, patience)
        if not library.is_file():
            raise CompilerError(f"the C compiler {command[0]!r} wrote no library")
        return library.read_bytes()


@contextlib.contextmanager
def _workplace() -> Iterator[str]:
    try:
        # On Windows, a virus scanner may still have the library open.
        with tempfile.TemporaryDirectory(prefix="funcrnn-", ignore_cleanup_errors=True) as folder:
            yield folder
    except OSError as error:
        raise CompilerError(f"the C compiler has nowhere to work: {error}") from None


def _run(command: tuple[str, ...], folder: str, patience: int) -> str:
    # Zig keeps every object that it compiles in its local cache, without limit, and its C runtime in the global one.
    environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": folder}
    if "ziglang" in " ".join(command):
        environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(cache.private_folder("zig")))
    try:
        done = _run_to_end(command, environment, patience)
    except subprocess.TimeoutExpired:
        raise CompilerError(f"the C compiler {command[0]!r} took over {patience} s") from None
    except OSError as error:
        raise CompilerError(f"the C compiler {command[0]!r} does not start: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.splitlines()
        message = next((line for line in lines if "error" in line), " ".join(lines))[:_LONGEST_MESSAGE]
        raise CompilerError(f"the C compiler {command[0]!r} failed with status {done.returncode}: {message!r}")
    return done.stdout


def _run_to_end(
    command: tuple[str, ...], environment: dict[str, str], patience: int
) -> subprocess.CompletedProcess[str]:
    """As `subprocess.run`, which on a timeout would stop only `cc`, and leave the programs that do its work running."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        env=environment,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    ) as process:
        try:
            printed, errors = process.communicate(timeout=patience)
        except BaseException:  # Ctrl-C too, which does not reach another session.
            with contextlib.suppress(OSError):  # It may just have ended.
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, printed, errors)

"""Turns C source into a shared library, with the machine's own compiler."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import tempfile

from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime.cache import cached

# The generator has done most of an optimiser's work. It also says where a product and a sum may round once.
# GCC clears the wide registers on return only with the second flag.
_FLAGS = ("-O1", "-fexpensive-optimizations", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-w")
_NATIVE = (("-march=native",), ("-mcpu=native",), ())
_INEXACT = ("FAST_MATH", "FINITE_MATH_ONLY", "ASSOCIATIVE_MATH", "RECIPROCAL_MATH", "NO_SIGNED_ZEROS")
_PATIENCE = 120
_LONGEST_MESSAGE = 400


class CompilerError(Unfit):
    """There is no C compiler, or it failed."""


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
        return cached("c", (source, self.command, self.macros), functools.partial(self._build, source))

    def _build(self, source: str) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="funcrnn-") as folder:
                code, library = pathlib.Path(folder, "loop.c"), pathlib.Path(folder, "loop.so")
                code.write_text(source, "ascii")
                _run((*self.command, "-shared", "-fPIC", str(code), "-o", str(library), "-lm"))
                if not library.is_file():
                    raise CompilerError(f"the C compiler {self.command[0]!r} wrote no library")
                return library.read_bytes()
        except OSError as error:
            raise CompilerError(f"the C compiler has nowhere to work: {error}") from None


def find() -> Compiler:
    """`CC`, else `cc`, else the one in the `ziglang` package."""
    found = _probe(os.environ.get("CC", ""), os.environ.get("PATH", ""))
    if isinstance(found, str):
        raise CompilerError(found)
    return found


@functools.cache
def _probe(named: str, path: str) -> Compiler | str:
    try:
        words = shlex.split(named) or ["cc"]
    except ValueError as error:
        return f"CC={named!r} is not a command: {error}"
    if not named and not shutil.which("cc", path=path):
        if not importlib.util.find_spec("ziglang"):
            return 'there is no C compiler; install one, or `pip install "funcrnn[compiler]"`'
        words = [sys.executable, "-m", "ziglang", "cc"]
    # The user's flags come last, so that they win.
    first = next((i for i, word in enumerate(words) if word.startswith("-") and named), len(words))
    reason = ""
    for native in _NATIVE:
        command = (*words[:first], *_FLAGS, *native, *words[first:])
        try:
            macros = "\n".join(sorted(_run((*command, "-dM", "-E", "-x", "c", os.devnull)).splitlines()))
        except CompilerError as error:
            reason = str(error)
            continue
        if any(f"#define __{name}__ 1" in macros for name in _INEXACT):
            return "CC turns on -ffast-math or a part of it, which changes results; leave that flag out"
        return Compiler(command, macros) if "#define __GNUC__ " in macros else f"{words[0]!r} is neither GCC nor Clang"
    return reason


def _run(command: tuple[str, ...]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise CompilerError(f"the C compiler {command[0]!r} took over {_PATIENCE} s") from None
    except OSError as error:
        raise CompilerError(f"the C compiler {command[0]!r} does not start: {error.strerror}; set CC to one") from None
    if done.returncode:
        lines = done.stderr.splitlines()
        message = next((line for line in lines if "error" in line), " ".join(lines))[:_LONGEST_MESSAGE]
        raise CompilerError(f"the C compiler {command[0]!r} failed with status {done.returncode}: {message!r}")
    return done.stdout

"""The systems that Zig builds for on this machine, and the emulators that run what it builds."""

import dataclasses
import os
import pathlib
import shlex
import subprocess
import sys

import jax

from funcrnn.engine.runtime import compiler

ROOT = pathlib.Path(__file__).resolve().parents[2]
BUILD = pathlib.Path(os.environ.get("FUNCRNN_CROSS_BUILD", ROOT / "build/cross"))
# Zig takes minutes to build the C and C++ libraries of each system, so they must outlast the tests' own cache.
os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(BUILD / "zig"))


@dataclasses.dataclass(frozen=True)
class System:
    """`target` and `processor` are Zig's names. `emulator` is the command that runs a program of this system."""

    target: str
    processor: str
    emulator: tuple[str, ...] = ()

    @property
    def cc(self):
        """A value for `CC`."""
        for_wine = ["-include", str(pathlib.Path(__file__).with_name("wine.h"))] if "wine" in self.emulator else []
        return shlex.join([*compiler.zig_command(self.target), f"-mcpu={self.processor}", *for_wine])

    def path(self, path):
        """As a program in the emulator names a file of this machine."""
        return "Z:" + str(path).replace("/", "\\") if "windows" in self.target else str(path)

    def built_library(self):
        folder = BUILD / self.target
        settings = {
            "CMAKE_TOOLCHAIN_FILE": ROOT / "cmake/zig.cmake",
            "ZIG_TARGET": self.target,
            "Python_EXECUTABLE": sys.executable,
        }
        _run("cmake", "-S", ROOT, "-B", folder, *(f"-D{name}={value}" for name, value in settings.items()))
        _run("cmake", "--build", folder, "--target", "funcrnn_cpu", "--parallel", str(os.cpu_count()))
        return folder / "funcrnn/engine/runtime/libfuncrnn_cpu.so"

    def built_host(self):
        source, program = pathlib.Path(__file__).with_name("host.c"), BUILD / self.target / "host.exe"
        _run(*compiler.zig_command(self.target), "-O1", "-I", jax.ffi.include_dir(), source, "-o", program)
        return program


def _run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{done.stdout[-6000:]}")


def _arm(qemu_processor, zig_processor):
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", qemu_processor
    return System("aarch64-linux-gnu.2.27", zig_processor, emulator)


SYSTEMS = {
    "arm": _arm("max", "neoverse_n1"),  # with the units for bfloat16 and 8 bits
    "old-arm": _arm("cortex-a53", "cortex_a53"),  # with neither
    "windows": System("x86_64-windows-gnu", "native", ("env", "WINEDEBUG=-all", f"WINEPREFIX={BUILD}/wine", "wine")),
    "macos": System("aarch64-macos.11.0", "apple_m1"),
}

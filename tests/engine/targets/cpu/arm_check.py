"""`make arm-check`: the Arm build of the CPU loop under QEMU, on processors with and without the matrix units.

Python and JAX stay on this machine. Each plan is made here, and replay.cc runs it in the emulator.
"""

import io
import pathlib
import subprocess

import jax
import numpy as np
import pytest

from funcrnn.engine.program import rows as ir
from funcrnn.engine.targets import cpu
from funcrnn.engine.targets.cpu import library
from funcrnn.engine.targets.cpu.formats import Format
from funcrnn.engine.targets.cpu.translate import Translation
from tests.engine.targets.cpu import programs, test_formats, test_programs

HERE = pathlib.Path(__file__).parent
ROOT, COMPILER = HERE.parents[3], "aarch64-linux-gnu-g++"
TYPES = ["real", "bool", "int8", "bfloat16", "float16", "float32", "float64"]
UNITS = {"cortex-a53": set(), "neoverse-n1": {Format.INT8_QUADS}, "max": {Format.INT8_QUADS, Format.BFLOAT16_PAIRS}}


@pytest.fixture(scope="module")
def replay():
    folder, native = ROOT / "build/arm", ROOT / "funcrnn/engine/runtime/native"
    settings = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_CXX_COMPILER": COMPILER, "XLA_INCLUDE_DIR": jax.ffi.include_dir()}
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items())], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "funcrnn_cpu", "--parallel", "2"], check=True)
    objects = [path for path in folder.glob("funcrnn/engine/runtime/**/*.o") if path.name != "ffi.cc.o"]
    flags = ["-std=c++17", "-static", "-pthread", "-I", native]
    subprocess.run([COMPILER, *flags, HERE / "replay.cc", *objects, "-o", folder / "replay"], check=True)
    return folder / "replay"


@pytest.fixture(autouse=True, params=UNITS)
def processor(request, replay, monkeypatch):
    command = ["qemu-aarch64", "-cpu", request.param, replay]
    name, operations, formats = subprocess.check_output([*command, "describe"], text=True).splitlines()
    offered = frozenset(Format(int(number)) for number in formats.split())
    assert (name, offered) == ("neon", {format.widened for format in Format} | UNITS[request.param])
    monkeypatch.setattr(library, "load", lambda: library.Library((name,), tuple(operations.split()), (offered,)))

    def run(program, operands, tuned):
        translation = Translation(program, operands)
        results = call(command, cpu.plan(translation, tuned), translation.arguments, translation.results)
        states, streams = len(operands.states), len(operands.states) + len(program.outputs)
        return ir.Results(results[:states], results[states:streams], results[streams:])

    for module in (programs, test_formats):
        monkeypatch.setattr(module, "compiled", lambda *case: lambda: run(*case))


def call(command, plan, arguments, results):
    message = np.int64([len(plan), *plan, len(arguments) + len(results)]).tobytes()
    for index, array in enumerate([*arguments, *results]):
        is_result = index >= len(arguments)
        message += np.int64([TYPES.index(array.dtype.name), is_result, array.ndim, *array.shape]).tobytes()
        message += b"" if is_result else array.tobytes()
    output = io.BytesIO(subprocess.check_output(command, input=message))
    return [np.frombuffer(output.read(r.size * r.dtype.itemsize), r.dtype).reshape(r.shape) for r in results]


@pytest.mark.parametrize("seed", range(24))
def test_random_products(seed):
    test_formats.test_random_products("neon", seed)


def test_rows_that_are_huge_tiny_or_not_finite():
    test_formats.test_rows_that_are_huge_tiny_or_not_finite("neon")


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_cut_up_at_random(seed):
    test_programs.test_a_random_program_cut_up_at_random("neon", seed)

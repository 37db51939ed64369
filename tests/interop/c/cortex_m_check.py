"""`make cortex-m`: trained models, built for bare microcontrollers, pass their self-tests under QEMU.

It prints what each needs. QEMU counts instructions, and knows nothing of cycles.
"""

import pathlib

import pytest

import funcrnn as fr
from funcrnn.interop.network.example import signature_of
from tests.interop.c.build import C99, STRICT, run

BOARD = pathlib.Path(__file__).parent / "board"
STEPS = 8
CORES = {
    "M4F": (("-mcpu=cortex-m4", "-mfloat-abi=hard"), "mps2-an386", 25e6),
    "M0": (("-mcpu=cortex-m0",), "microbit", 16e6),
}


@pytest.mark.parametrize(
    ("name", "quantized", "core"),
    [
        ("guitarml_ts9_gru.json", False, "M4F"),
        ("guitarml_ts9_gru.json", False, "M0"),
        ("emg_gru.keras", False, "M4F"),
        ("tfjs_char_lstm", False, "M4F"),
        ("tfjs_char_lstm", True, "M4F"),
    ],
)
def test_a_trained_model(name, quantized, core, shared_data, tmp_path, capsys):
    layer, params = fr.interop.load_model(shared_data / "models" / name)
    xs, (processor, board, hertz) = signature_of(layer, params).example(), CORES[core]
    fr.interop.to_c(layer, fr.quantize(params) if quantized else params, xs, tmp_path)
    bare = "-nostartfiles", "--specs=nano.specs", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"
    compile_ = "arm-none-eabi-gcc", *processor, *C99, *STRICT, "-O2", "-ffp-contract=fast", *bare, tmp_path / "model.c"
    link = "-T", BOARD / "memory.ld", "-lm", "-o"

    run(*compile_, "-Wl,--entry=model_step,--undefined=model_reset", *link, tmp_path / "alone")
    code, data, zeros = map(int, run("arm-none-eabi-size", tmp_path / "alone").splitlines()[1].split()[:3])
    program = BOARD / "start.c", BOARD / "main.c", f"-I{tmp_path}", f"-DSTEPS={STEPS}", "-DMODEL_SELF_TEST"
    run(*compile_, *program, *link, tmp_path / "program")
    console = "-display", "none", "-chardev", "stdio,id=out", "-semihosting-config", "enable=on,chardev=out"
    one_a_nanosecond = "-icount", "shift=0"
    printed = run("qemu-system-arm", "-M", board, *console, *one_a_nanosecond, "-kernel", tmp_path / "program")
    state, stack, ticks = map(int, printed.split())
    with capsys.disabled():
        print(
            f"\n{name}{' in 8 bits' * quantized} on a Cortex-{core}: flash {code + data:,} bytes; "
            f"RAM {state:,} of state, {stack:,} of stack and {data + zeros:,} of libm's; "
            f"{ticks * 1e9 / hertz / STEPS:,.0f} instructions a step"
        )

"""The generated kernel against the NumPy meaning of its program, in every way of spreading it over the chip."""

import jax
import numpy as np
import pytest

from funcrnn.engine.targets.cuda.device import H100
from funcrnn.engine.targets.cuda.lanes import Lanes
from funcrnn.engine.targets.cuda.layout import RING_TURNS, KernelLayout, Team
from funcrnn.engine.targets.cuda.rows import program as ir
from tests.engine import rows_oracle
from tests.engine.targets.cuda import programs
from tests.engine.targets.cuda.emulator import emulate
from tests.engine.targets.cuda.programs import BFLOAT16, Builder, matrices_of
from tests.support import assert_close

TF32, MASKED = {"precise": False}, {"masked": True}
LONG = RING_TURNS + 5

# The program, its width, (B, T), its types, its options, and the team.
CASES = [
    (programs.lstm, 13, (3, 11), {}, MASKED, Team("block", 1, 2, 64, True, False)),
    (programs.lstm, 8, (1, 1), {}, {"reverse": True}, Team("block", 1, 1, 32, False, False)),
    (programs.lstm, 21, (3, 7), {"stored": BFLOAT16}, MASKED, Team("cluster", 3, 2, 64, False, True)),
    (programs.lstm, 21, (9, 3), {"stored": BFLOAT16}, {}, Team("grid", 2, 6, 32, False, False)),
    (programs.lstm_backward, 21, (5, LONG), TF32, {}, Team("grid", 3, 2, 32, False, True)),
    (programs.lstm_backward, 37, (3, 4), {"stored": BFLOAT16}, MASKED, Team("cluster", 2, 3, 64, True, True)),
    (programs.layer_norm_lstm, 21, (3, 5), {}, {}, Team("cluster", 2, 3, 64, False, False)),
    (programs.layer_norm_lstm, 70, (2, 3), {}, {}, Team("grid", 3, 1, 64, False, False)),
    (programs.layer_norm_lstm, 135, (1, 3), {}, {}, Team("block", 1, 1, 256, False, False)),
    (programs.gru_before, 11, (13, 4), {"stored": np.float16}, {}, Team("block", 1, 12, 64, True, True)),
    (programs.gru_before, 19, (2, 9), {"dtype": np.float64}, MASKED, Team("cluster", 2, 1, 64, True, False)),
    (programs.awkward, 11, (3, 5), {}, MASKED, Team("grid", 2, 2, 64, True, False)),
    (
        programs.awkward,
        9,
        (2, 5),
        {"dtype": np.float64, "stored": np.float32},
        {},
        Team("block", 1, 1, 32, False, True),
    ),
    (programs.elementwise, 31, (3, 12), {}, {"reverse": True}, Team("block", 2, 2, 0, False, False)),
]


def results_of(launch, layout, operands):
    with jax.enable_x64(layout.real_bytes == 8):
        return jax.device_get(jax.jit(lambda arrays: launch(layout, ir.Operands(*operands[:2], *arrays)))(operands[2:]))


def tolerance_of(builder):
    by_type = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.5e-2}
    return by_type[builder.stored.name] if builder.precise else 2e-3


@pytest.mark.long
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}-{case[-1].scope}")
def test_kernel_matches_reference(machine, case):
    (device, launch), (build, width, sizes, types, options, team) = machine, case
    if team.scope == "cluster" and team.blocks > device.largest_cluster:
        pytest.skip("this GPU has no clusters")
    builder = Builder(*sizes, **types)
    program, operands = build(builder, width, **options)
    # With six processors, a grid's teams must each take several sets of rows.
    layout = KernelLayout(Lanes(program), matrices_of(operands), team, device._replace(processors=6))
    assert layout.fits
    assert_close(results_of(launch, layout, operands), rows_oracle.run(program, operands), tolerance_of(builder))


@pytest.mark.parametrize("types", [{}, TF32], ids=["plain", "tensor cores"])
def test_weights_that_overflow_the_registers(machine, types):
    (device, launch), builder = machine, Builder(2, 2, **types)
    program, operands = programs.lstm(builder, 61)
    layout = KernelLayout(Lanes(program), matrices_of(operands), Team("block", 1, 2, 64, False, True), device)
    assert 0 < layout.products[0].in_registers < layout.products[0].tiling.slots
    assert_close(results_of(launch, layout, operands), rows_oracle.run(program, operands), tolerance_of(builder))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_operation_on_extreme_numbers(machine, dtype):
    device, launch = machine
    program, operands = programs.every_operation(Builder(1, 1, dtype))
    actual = results_of(
        launch, KernelLayout(Lanes(program), (), Team("block", 2, 1, 0, False, False), device), operands
    )
    for (_, span), got, want in zip(
        program.outputs, actual.outputs, rows_oracle.run(program, operands).outputs, strict=True
    ):
        limits = np.finfo(dtype)
        np.testing.assert_allclose(got, want, 64 * limits.eps, limits.tiny, err_msg=str(program.values[span.value]))


def test_a_nan_of_all_ones_does_not_stall_a_grid(machine):
    """That pattern also marks a word of the ring as not yet written."""
    device, launch = machine
    program, operands = programs.lstm(Builder(2, 3), 16)
    operands.states[0].view(np.uint32)[0, 5] = 0xFFFFFFFF
    layout = KernelLayout(Lanes(program), matrices_of(operands), Team("grid", 2, 2, 32, False, False), device)
    actual, expected = results_of(launch, layout, operands).states[0], rows_oracle.run(program, operands).states[0]
    assert np.isnan(actual[0]).all()
    assert_close(actual[1], expected[1])


@pytest.mark.parametrize("needed", ["sync_block();", "await_copy_groups<DEPTH - 2>();"])
def test_the_emulator_notices_a_missing_wait(machine, needed):
    program, operands = programs.lstm(Builder(2, 4), 13)
    layout = KernelLayout(Lanes(program), matrices_of(operands), Team("block", 1, 2, 64, True, False), H100)
    actual = results_of(lambda *case: emulate(*case, lambda source: source.replace(needed, "", 1)), layout, operands)
    assert not np.allclose(actual.states[0], rows_oracle.run(program, operands).states[0], atol=1e-3)

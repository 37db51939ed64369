"""The interpreter against the NumPy meaning of a program."""

import concurrent.futures
import dataclasses

import jax
import numpy as np
import pytest

from funcrnn.engine.program import rows as ir
from funcrnn.engine.targets import cpu
from funcrnn.engine.targets.cpu import tuning
from tests.engine.targets.cpu.programs import (
    FLOAT32,
    FLOAT64,
    RandomProgram,
    assert_matches_reference,
    compiled,
    random_tuning,
)


def draw(seed, widths=None, rows=None, steps=None, **options):
    rng = np.random.default_rng(seed)
    rows, steps = rows or int(rng.choice([1, 2, 3, 5, 8, 13, 20])), steps or int(rng.choice([1, 2, 7, 19]))
    widths = widths or [int(rng.choice(group)) for group in ([1, 2, 3, 7, 8], [15, 16, 17, 32, 45], [48, 64, 71, 130])]
    options = {"dtype": FLOAT64 if seed % 4 == 3 else FLOAT32, "masked": seed % 3 == 1, **options}
    drawn = RandomProgram(rng, rows, steps, widths, **options)
    return drawn.program, drawn.operands, random_tuning(rng, rows)


@pytest.mark.parametrize("seed", range(48))
def test_a_random_program_cut_up_at_random(instruction_set, seed):
    assert_matches_reference(*draw(seed))


@pytest.mark.parametrize("seed", range(100, 106))
def test_matrices_deep_enough_for_several_passes(instruction_set, seed):
    assert_matches_reference(*draw(seed, widths=[37, 400, 1100], steps=3, size=8))


@pytest.mark.parametrize("seed", range(200, 204))
def test_more_rows_than_one_product_takes(instruction_set, seed):
    assert_matches_reference(*draw(seed, widths=[5, 100, 200], rows=260, steps=2, size=10))


@pytest.mark.parametrize("cores", [1, 2, 7, 64])
@pytest.mark.parametrize(("rows", "steps", "widths"), [(1, 300, [40, 150]), (4, 20, [64, 600]), (70, 9, [33, 200])])
def test_the_chosen_tuning_for_any_number_of_cores(monkeypatch, cores, rows, steps, widths):
    monkeypatch.setattr(tuning, "cores", lambda: cores)
    assert_matches_reference(*draw(300 + cores, widths, rows, steps, size=12)[:2])


def test_states_that_trade_places_with_no_stream():
    first, second = np.float32([[1, 2, 3]]), np.float32([[4, 5, 6]])
    values = (ir.Carried(0, 3), ir.Carried(1, 3), ir.Concat((ir.Span(0, 1, 2), ir.Span(0, 0, 1)), 3))
    program = ir.Program(FLOAT32, values, (), (ir.Span(1, 0, 3), ir.Span(2, 0, 3)), (), (), False, None)
    states = compiled(program, ir.Operands(1, 3, [], [first, second], [], [], []))().states
    np.testing.assert_array_equal(states, [[[5, 6, 4]], [[3, 1, 2]]])


def test_a_program_with_no_result():
    program = ir.Program(FLOAT32, (), (), (), (), (), False, None)
    assert cpu.run(program, ir.Operands(2, 3, [], [], [], [], [])) == ([], [], [])


@pytest.mark.parametrize(("groups", "members", "pipelined"), [(2, 1, False), (1, 2, False), (1, 2, True), (3, 2, True)])
def test_calls_from_several_threads_give_the_same_bits(groups, members, pipelined):
    program, operands, tuned = draw(7, [40, 130], rows=12, steps=60, dtype=FLOAT32, masked=False)
    assert program.sums and program.next_states
    run = compiled(program, operands, dataclasses.replace(tuned, groups=groups, members=members, pipelined=pipelined))
    first = run()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for again in pool.map(lambda _: run(), range(24)):
            jax.tree.map(np.testing.assert_array_equal, again, first)

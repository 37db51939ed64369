"""Weights that come back are not packed again, and no change to them goes unseen."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from funcrnn.engine.program import rows as ir
from funcrnn.engine.runtime import installed
from funcrnn.engine.targets import cpu
from funcrnn.engine.targets.cpu.tuning import Tuning
from tests.engine.targets.cpu.programs import FLOAT32
from tests.support import assert_close

DEPTH, WIDTH = 301, 499


def times_reused():
    return installed.register("cpu").funcrnn_times_reused()


def product(members=2, rows_at_once=1, transposed=False):
    """A function of a matrix, which gives it back by multiplying the identity by it."""
    depth, width = (WIDTH, DEPTH) if transposed else (DEPTH, WIDTH)
    values = ir.Input(0, depth), ir.Product(ir.Span(0, 0, depth), 0, transposed, width, narrow=True)
    outputs = ((ir.Stream(width, FLOAT32, True), ir.Span(1, 0, width)),)
    program = ir.Program(FLOAT32, values, (ir.Stream(depth, FLOAT32, True),), (), outputs, (), False, None)
    tuned = Tuning(1, members, False, rows_at_once, rows_at_once, 1000, True, True, True, False)

    @jax.jit
    def run(x, matrix):
        y = cpu.run(program, ir.Operands(depth, 1, [x], [], [], [], [matrix]), tuned).outputs[0][0]
        return y.T if transposed else y

    x = np.eye(depth, dtype=np.float32)[None]
    return lambda matrix: assert_close(run(x, matrix), matrix, 1e-6)


def random_matrix(seed, dtype=np.float32):
    return np.random.default_rng(seed).integers(1, 100, (DEPTH, WIDTH)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_weights_are_reused_until_one_number_changes(instruction_set, dtype):
    check, matrix = product(rows_at_once=48), random_matrix(0, dtype)
    for place in (0, 4096 // matrix.itemsize, 77_777, matrix.size - 1):
        for _ in range(4):
            check(matrix)
        before = times_reused()
        check(matrix.copy())
        assert times_reused() == before + 1
        matrix.flat[place] *= -1
        check(matrix)
        assert times_reused() == before + 1


def test_numbers_or_blocks_that_trade_places_are_a_change():
    check, matrix = product(rows_at_once=48), random_matrix(1)
    for first, second, count in ((0, 1, 1), (2, 18, 1), (0, 1024, 1024)):
        for _ in range(5):
            check(matrix)
        one, other = slice(first, first + count), slice(second, second + count)
        matrix.flat[one], matrix.flat[other] = matrix.flat[other], matrix.flat[one]
        check(matrix)


def test_weights_that_change_at_each_call_are_not_kept():
    check, before = product(rows_at_once=48), times_reused()
    for seed in range(10, 14):
        for _ in range(3):
            check(random_matrix(seed))
    assert times_reused() == before


def test_layouts_of_one_matrix_are_kept_apart_by_calls_from_several_threads():
    checks = [product(1, 6), product(2, 48), product(3, 48), product(2, 48, transposed=True)]
    matrices, before = [random_matrix(2), random_matrix(3)], times_reused()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: checks[i % 4](matrices[i // 4 % 2]), range(64)))
    assert times_reused() > before

"""Cells that are linear in their state give the same result in parallel as in the loop."""

import dataclasses

import jax
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.catalog import example
from tests.support import ORACLE, assert_close, value_and_gradients

MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], bool)
RESETS = np.array([[0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [1, 0, 0, 0, 1]], bool)


@pytest.mark.long
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (fr.min_gru(4), {"mask": MASK, "resets": RESETS, "reverse": True}),
        (fr.min_lstm(4), {"mask": MASK.T, "resets": RESETS.T, "time_major": True, "checkpoint": 3}),
        (fr.lru(4), {"mask": MASK, "resets": RESETS}),
        (fr.lru(4), {"resets": RESETS.T, "reverse": True, "time_major": True}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else repr(value),
)
def test_values_and_gradients_equal_the_loops(cell, options):
    params, xs, state = example(cell, rows=3)
    xs = np.swapaxes(xs, 0, 1) if options.get("time_major") else xs
    xs = np.where(options["mask"][..., None], xs, np.nan) if "mask" in options else xs

    def results(cell):
        return value_and_gradients(cell, params, xs, state, **ORACLE, **options)

    assert_close(results(dataclasses.replace(cell, parallel=True)), results(cell))


def test_the_parallel_form_has_no_loop():
    def program(cell):
        return str(jax.make_jaxpr(lambda *a: fr.unroll(cell, *a, backend="scan", backward="autodiff"))(*example(cell)))

    assert "scan[" in program(fr.lru(4)) and "scan[" not in program(fr.lru(4, parallel=True))


def test_nan_does_not_cross_a_reset():
    cell = fr.min_gru(4, parallel=True)
    params, xs, state = example(cell, rows=1)
    ys, _ = fr.unroll(cell, params, xs.at[0, 1].set(np.nan), state * np.nan, resets=np.arange(5)[None] == 3)
    assert np.isfinite(ys[0]).all(-1).tolist() == [False, False, False, True, True]


def test_bptt_and_empty_sequences_fall_back_on_the_loop():
    cell, parallel = fr.min_gru(4), fr.min_gru(4, parallel=True)
    params, xs, state = example(cell)
    assert_close(*(fr.bptt(layer, params, xs, np.ones((2, 5, 4), "float32"), state) for layer in (parallel, cell)))
    assert_close(fr.unroll(parallel, params, xs[:, :0], state), (np.zeros((2, 0, 4)), state))

"""Every built-in cell, with its options, for the tests that all of them must pass."""

import jax
import pytest

import funcrnn as fr
from tests.support import normal, random_params, randomized

FAMILY = [
    fr.elman(4),
    fr.lstm(4),
    fr.gru(4),
    fr.mgu(4),
    fr.ind_rnn(4),
    fr.sru(4),
    fr.light_gru(4),
    fr.slstm(4),
    fr.min_gru(4),
    fr.min_lstm(4),
    fr.lru(4),
    fr.conv_lstm(4, (3,)),
]
VARIANTS = [
    fr.elman(4, activation="relu", bias=False, clip=0.7),
    fr.lstm(4, peephole="full", projection=2, cell_clip=0.3),
    fr.lstm(4, peephole="diagonal", coupled=True, bias=False, clip=0.8),
    fr.lstm(4, peephole="diagonal", activation="softsign", gate_activation="hard_sigmoid", output_activation="elu"),
    fr.lstm(4, layer_norm=True),
    fr.gru(4, reset="before"),
    fr.gru(4, bias=False, activation="relu", gate_activation="hard_sigmoid", clip=0.8),
    fr.mgu(4, variant="flax"),
    fr.ind_rnn(4, max_gain=0.3, activation="tanh"),
    fr.sru(3, skip_scale=1.7),
    fr.light_gru(4, layer_norm=True),
    fr.slstm(4, heads=2, forget="exp"),
    fr.conv_lstm(2, (2, 3), bias=False),
]


def each(cells):
    return pytest.mark.parametrize("cell", cells, ids=repr)


def example(cell, rows=2, steps=5, dtype=None):
    """Random parameters, inputs and first state."""
    space = (5, 4, 3)[: len(getattr(cell, "kernel", ()))]
    xs = normal(0, rows, steps, *space, 3, dtype=dtype)
    params = random_params(cell, xs)
    state = randomized(jax.eval_shape(lambda: cell.initial_state(params, xs[:, 0])), 1)
    if isinstance(cell, fr.slstm):
        state = state._replace(n=abs(state.n) + 1)
    return params, xs, state

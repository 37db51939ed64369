"""Layers survive pickling and copying, and their states survive `jax.export`'s serialisation."""

import copy
import pickle

import jax
import jax.numpy as jnp
import pytest

import funcrnn as fr
from tests.cells.catalog import FAMILY, VARIANTS
from tests.compose.nerv_graphs import lstm_graph
from tests.layers.test_layers import CASES
from tests.support import assert_close, normal, random_params


def add(params, x, h):
    return h + x, h + x


LAYERS = [
    *FAMILY,
    *VARIANTS,
    *(case[0] for case in CASES),
    fr.lstm(2, activation=jax.nn.relu, gate_activation=jnp.sin, w_init=jax.nn.initializers.ones, dtype=jnp.bfloat16),
    fr.stack(fr.embedding(3, 2), jnp.tanh, jax.nn.relu, jax.nn.gelu, jnp.abs, add),
    fr.bidirectional(fr.residual(fr.gru(2)), fr.residual(fr.reverse(fr.gru(2))), merge=jnp.maximum),
    fr.with_states(fr.learned_state(fr.zoneout(fr.drop_connect(fr.recurrent_dropout(fr.lstm(2), 0.1), 0.2), 0.3))),
    fr.graph({"h": jnp.add}, ["x, h[t-1] -> h"], outputs="h", widths={"h": 2}),
    lstm_graph(2),
]


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_equal(copied):
    for layer in LAYERS:
        assert copied(layer) == layer and hash(copied(layer)) == hash(layer)


def test_every_cells_state_passes_through_a_serialised_export():
    pytest.importorskip("flatbuffers")
    states = [cell.zero_state(lambda size: normal(0, 2, size)) for cell in FAMILY]
    exported = jax.export.export(jax.jit(lambda states: states))(states)
    assert_close(jax.export.deserialize(exported.serialize()).call(states), states, 0)
    assert fr.SLSTMState in map(type, states)


@pytest.mark.parametrize("container", [tuple, list])
def test_a_step_takes_a_plain_pair_for_a_named_state(container):
    cell, x, state = fr.lstm(2), normal(0, 2, 3), fr.LSTMState(*normal(1, 2, 2, 2))
    params = random_params(cell, x)
    assert_close(*jax.jit(lambda: [cell.step(params, x, given) for given in (container(state), state)])(), 0)

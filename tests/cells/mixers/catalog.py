"""The mixing layers at sizes where no two axes are alike."""

import jax
import pytest

import funcrnn as fr
from tests.support import normal, random_params, randomized

MIXERS = [
    fr.mamba(4, state_size=5, rank=2, kernel=3),
    fr.mamba2(6, state_size=5, head_size=2, groups=2),
    fr.gated_delta_net(4, heads=2, key_size=5, value_size=6),
    fr.gla(4, heads=2, key_size=5, value_size=6, rank=2, temperature=2),
    fr.mlstm(4, heads=2, key_size=5, value_size=6, kernel=2),
    fr.rg_lru(4, inner_size=6, blocks=2),
]


def each(layers):
    return pytest.mark.parametrize("layer", layers, ids=lambda layer: layer.kind)


def example(layer, rows=3, steps=7):
    """Random parameters, inputs and first state."""
    xs = normal(0, rows, steps, 3)
    params = random_params(layer, xs)
    return params, xs, randomized(jax.eval_shape(layer.initial_state, params, xs[:, 0]), 1)

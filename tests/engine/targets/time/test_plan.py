"""Which loops are tried in parallel in time."""

import jax
import jax.numpy as jnp
import pytest

import funcrnn as fr
from funcrnn.engine.stages import stages_of


def smooth(level, x):
    level = jnp.tanh(0.5 * level + x)
    return level, level


def add_up(total, x):
    return total + x, total


def search(level, x):
    return jax.lax.while_loop(lambda level: level < x, lambda level: 2 * level + 1, level) / 3, level


def tried(step, shape, steps):
    return fr.explain_scan(step, jnp.zeros(shape), jnp.zeros((steps, *shape))).loops[0].in_time


def test_the_stages_show_the_chunks_only_of_a_loop_that_is_tried():
    def stages(step):
        return stages_of(lambda xs: fr.scan(step, 0.0, xs), jnp.zeros(10_000))[0]

    assert "tanh" in stages(smooth)["chunks"]
    assert "chunks" not in stages(search)


def test_a_long_filter_is_tried_in_both_directions():
    assert tried(smooth, (), 10_000) == (True, True)


@pytest.mark.parametrize(
    ("step", "shape", "steps"),
    [(smooth, (), 500), (smooth, (256,), 10_000), (add_up, (), 10_000), (search, (), 10_000)],
    ids=["short", "many rows", "only a total", "a while loop"],
)
def test_others_are_not(step, shape, steps):
    assert tried(step, shape, steps) == (False, False)

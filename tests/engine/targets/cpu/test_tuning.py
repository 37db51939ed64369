"""The fixed rules: which backend runs, and how the work is cut up."""

import jax
import jax.numpy as jnp
import pytest

import funcrnn as fr
from funcrnn.engine.targets.cpu import tuning
from tests.support import ORACLE, assert_close, normal


def shapes(layer, rows, steps, features):
    xs = jax.ShapeDtypeStruct((rows, steps, features), jnp.float32)
    return jax.eval_shape(layer.init, jax.random.key(0), xs), xs


def lowered(layer, *sizes):
    return jax.jit(lambda params, xs: fr.unroll(layer, params, xs)).lower(*shapes(layer, *sizes)).as_text()


@pytest.mark.parametrize(
    ("size", "rows", "steps", "fused"),
    [
        *[(8, 1, 1, False), (8, 1, 2, True), (8, 32, 1, False), (512, 1, 1, False), (512, 64, 1, False)],
        *[(512, 64, 2, True), (2, 64, 8, False), (8, 64, 8, True)],
    ],
)
def test_auto_leaves_single_steps_and_narrow_states_to_the_scan(size, rows, steps, fused):
    assert ("funcrnn_cpu_loop" in lowered(fr.lstm(size), rows, steps, size)) == fused


@pytest.mark.parametrize(("width", "path"), [(4, "scan"), (32, "fused")])
def test_attention_over_a_long_memory_stays_fused_unless_its_pieces_are_narrow(width, path):
    def attend(memory, x, h):
        h = x + (jax.nn.softmax((h[:, None] * memory).sum(-1))[..., None] * memory).sum(1)
        return h, h

    arguments = (attend, normal(0, 2, 100, width), normal(1, 2, 3, width), normal(2, 2, width))
    assert fr.explain(*arguments).forward == path
    assert_close(fr.unroll(*arguments, backend="fused"), fr.unroll(*arguments, **ORACLE))


@pytest.fixture
def tuning_for(monkeypatch):
    def choose(cores, size, *sizes):
        chosen, original = [], tuning.choose
        monkeypatch.setattr(tuning, "cores", lambda: cores)
        monkeypatch.setattr(tuning, "choose", lambda *arguments: chosen.append(original(*arguments)) or chosen[-1])
        lowered(fr.lstm(size), *sizes)
        return chosen[-1]

    return choose


@pytest.mark.parametrize(("size", "rows"), [(64, 64), (1024, 64), (1024, 1)])
def test_many_cores_are_all_used(tuning_for, size, rows):
    tuned = tuning_for(16, size, rows, 200, 32)
    assert tuned.groups * tuned.members == 16


def test_a_short_chunk_of_a_stream_packs_nothing(tuning_for):
    tuned = tuning_for(2, 256, 1, 16, 128)
    assert not tuned.packs_in_loop and not tuned.packs_outside

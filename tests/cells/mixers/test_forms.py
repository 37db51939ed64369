"""A mixing layer's chunked form gives the result of its loop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.cells.mixers import chunked
from funcrnn.cells.mixers.episodes import Episodes
from tests.cells.mixers.catalog import MIXERS, each, example
from tests.support import ORACLE, assert_close, normal, value_and_gradients, weighted_sum

MASK = np.array([[1, 0, 1, 1, 0, 1, 1], [0, 0, 0, 0, 0, 0, 0], [0, 1, 1, 1, 1, 1, 0]], bool)
RESETS = np.array([[0, 0, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0, 0]], bool)
MAMBA, MAMBA2, DELTA, GLA, MLSTM, RG_LRU = MIXERS


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK", 4)


def in_chunks(layer):
    return dataclasses.replace(layer, parallel=True)


@pytest.mark.long
@each(MIXERS)
def test_values_and_gradients_under_masks_and_resets(layer):
    params, xs, state = example(layer)
    arguments, options = (params, np.where(MASK[..., None], xs, np.nan), state), {"mask": MASK, "resets": RESETS}
    expected = value_and_gradients(layer, *arguments, backend="compiled", **options)
    assert_close(value_and_gradients(in_chunks(layer), *arguments, **options), expected, 5e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (MLSTM, {"mask": MASK.T, "resets": np.roll(RESETS, -2, 1).T, "reverse": True, "time_major": True}),
        (MLSTM, {}),
        (RG_LRU, {"resets": np.roll(RESETS, -3, 1), "reverse": True, "checkpoint": 4}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value.kind,
)
def test_other_directions_and_layouts(layer, options):
    params, xs, state = example(layer)
    xs = np.swapaxes(xs, 0, 1) if options.get("time_major") else xs
    expected = fr.unroll(layer, params, xs, state, **ORACLE, **options)
    assert_close(fr.unroll(in_chunks(layer), params, xs, state, **options), expected)


@pytest.mark.parametrize(("layer", "decays"), [(DELTA, 1), (GLA, 5)], ids=["delta", "gla"])
def test_strong_decay_and_repeated_keys(layer, decays, monkeypatch):
    """One row forgets all at some steps and little at the others. One forgets nothing, and has a single key."""
    monkeypatch.setattr(chunked, "CHUNK", 64)
    q, k, v = normal(0, 2, 100, 1, 5), normal(1, 2, 100, 1, 5), normal(2, 2, 100, 1, 6)
    k = k.at[1].set(k[1, 0])
    g = jnp.where(normal(3, 2, 100, 1, decays) > 1.3, -3e5, -0.01).at[1].set(0)
    inputs = (q, k / jnp.linalg.norm(k, axis=-1, keepdims=True), v, g, jnp.ones((2, 100, 1, 1)))[: 4 + (layer is DELTA)]

    def looped(S, inputs):
        return fr.unroll(lambda _, x, S: layer.rule(S, *x), None, inputs, S, **ORACLE)

    def results(run):
        both = jax.grad(lambda *a: (weighted_sum(run(*a)), run(*a)), (0, 1), has_aux=True)
        return jax.jit(both)(normal(4, 2, 1, 5, 6), inputs)

    assert_close(results(lambda S, inputs: layer.chunked(Episodes(None, None), S, *inputs)), results(looped))


def test_nan_goes_neither_back_in_time_nor_across_a_reset():
    params, xs, state = example(DELTA, rows=2)
    state = state._replace(memory=state.memory.at[1].set(np.nan))
    resets = np.arange(7) == np.array([[3], [2]])
    ys, last = fr.unroll(in_chunks(DELTA), params, xs.at[0, 1].set(np.nan), state, resets=resets)
    assert np.isfinite(ys).all(-1).tolist() == [[1, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1, 1]]
    assert np.isfinite(last.memory).all()


@pytest.mark.parametrize("layer", [MAMBA, MAMBA2, DELTA, GLA, MLSTM, RG_LRU], ids=lambda layer: layer.kind)
def test_an_overflow_of_finite_inputs_stays_in_its_episode(layer):
    """In values and in gradients. The second of three episodes overflows, within a chunk or over several."""
    B, T = 4, 16
    starts, ends = np.array([[1], [2], [4], [3]]), np.array([[3], [8], [7], [14]])
    spoiled = (starts <= np.arange(T)) & (np.arange(T) < ends)
    stage = {}
    xs = normal(0, B, T, 3)
    params, _, state = example(layer, rows=B)

    def recur(*inputs, **constants):
        stage.update(inputs=inputs, constants=constants)
        return jax.vmap(lambda *step: layer.rule(memory, *step, **constants)[0], 1, 1)(*inputs)

    memory = getattr(state, "memory", state)
    jax.eval_shape(lambda: layer.mix(params, xs, lambda u: u, recur))
    # Decays and rates stay as they are; the other inputs, in that episode, are as large as can be.
    large = {"mamba": (1, 2, 3), "gated_delta_net": (2,), "rg_lru": (1,)}.get(layer.kind, (0, 1, 2))
    inputs = []
    for position, like in enumerate(stage["inputs"]):
        values = np.random.default_rng(position).uniform(0.5, 1, like.shape).astype("f")
        is_decay = position == {"mamba": None, "rg_lru": 0, "mlstm": 4}.get(layer.kind, 3)
        scale = np.where(spoiled, 3e38, 1).astype("f").reshape(B, T, *[1] * (like.ndim - 2))
        inputs.append(values * scale if position in large else -values / 9 if is_decay else values)
    constants = {name: -jnp.ones(like.shape) for name, like in stage["constants"].items()}
    resets = (np.arange(T) == starts) | (np.arange(T) == ends)

    def looped(memory, inputs):
        def step(_, x, memory):
            return layer.rule(memory, *x, **constants)

        return fr.unroll(step, None, tuple(inputs), memory, resets=resets, **ORACLE)

    def at_once(memory, inputs):
        return layer.chunked(Episodes(None, resets), memory, *inputs, **constants)

    def results(run):
        (ys, last), pull_back = jax.vjp(run, memory, inputs)
        # As from a norm after the layer, some of that episode's gradients are NaN, and the rest are large.
        d_ys = normal(1, *ys.shape).at[spoiled].multiply(1e30).at[spoiled & (np.arange(T) % 2 == 0)].set(np.nan)
        d_memory, d_inputs = pull_back((d_ys, last))
        return (ys, d_inputs), (last, d_memory)

    (wanted, wanted_ends), (found, found_ends) = (jax.jit(results, static_argnums=0)(run) for run in (looped, at_once))
    assert not np.isfinite(wanted[0][spoiled]).all()
    assert all(np.isnan(gradient[spoiled]).any() for gradient in found[1])
    assert_close(*(jax.tree.map(lambda a: a[~spoiled], each) for each in (found, wanted)), 1e-4)
    assert_close(found_ends, wanted_ends, 1e-4)


@pytest.mark.parametrize("layer", [DELTA, GLA], ids=lambda layer: layer.kind)
def test_the_chunked_form_has_forward_mode(layer):
    params, xs, state = example(layer)

    def tangents(layer, **options):
        def run(xs):
            return fr.unroll(layer, params, xs, state, resets=RESETS, **options)

        return jax.jit(lambda: jax.jvp(run, (xs,), (normal(5, *xs.shape),))[1])()

    assert_close(tangents(in_chunks(layer)), tangents(layer, **ORACLE), 5e-5)


def lowered(layer, platform, **options):
    arguments = example(layer, steps=8)
    traced = jax.jit(lambda *a: fr.unroll(layer, *a, **options)).trace(*arguments)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_auto_takes_the_chunked_form_on_an_accelerator_alone(monkeypatch):
    scores = "x4x4xf32"  # of each step of a chunk with each other
    assert scores in lowered(DELTA, "tpu")
    assert scores not in lowered(DELTA, "tpu", backend="scan")
    assert scores not in lowered(dataclasses.replace(DELTA, parallel=False), "tpu")
    assert scores in lowered(in_chunks(DELTA), "cpu") and scores not in lowered(DELTA, "cpu")
    assert "lapack" not in lowered(in_chunks(DELTA), "cpu")  # Two batches of its solves at once can deadlock.
    monkeypatch.setattr("funcrnn.sequence.explain.placement", lambda _: ("tpu", 1))
    assert fr.explain(DELTA, *example(DELTA)).forward == "chunked"


def test_both_forms_run_under_shard_map():
    params, xs, _ = example(RG_LRU, rows=2)
    split = {"mesh": jax.make_mesh((2,), ("rows",)), "in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P("rows")}

    def both(params, xs):
        return [fr.unroll(layer, params, xs) for layer in (RG_LRU, in_chunks(RG_LRU))]

    sharded = jax.device_put(xs, jax.NamedSharding(split["mesh"], jax.P("rows")))
    assert_close(jax.jit(jax.shard_map(both, **split))(params, sharded), [fr.unroll(RG_LRU, params, xs)] * 2)


class Halved(fr.gated_delta_net):
    def rule(self, S, q, k, v, g, beta):
        return super().rule(S, q, k, v, g, beta / 2)


class Doubled(fr.rg_lru):
    def step(self, params, x, state=None, *, key=None):
        return super().step(params, 2 * x, state)


def test_a_changed_rule_or_step_is_never_replaced_by_the_old_one():
    assert "triangular_solve" not in lowered(Halved(4), "tpu")
    with pytest.raises(ValueError, match="needs a `chunked` method"):
        Halved(4, parallel=True)
    with pytest.raises(ValueError, match="no `step` of its own"):
        Doubled(4, parallel=True)

"""What runs outside the loop: each value has one source, noise stays the same, and memory stays bounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from funcrnn.engine.graph import split
from tests.support import ORACLE, UNOPTIMISED, assert_close, jit, normal, value_and_gradients, weighted_sum

TWO_LARGEST = {
    "top_k": lambda z: z >= jax.lax.top_k(z, 2)[0][:, 1:],
    "sort": lambda z: z - jnp.sort(z)[:, -2:-1] >= 0,
}


@pytest.mark.parametrize("backend", ["fused", "hoisted"])
@pytest.mark.parametrize("name", TWO_LARGEST)
def test_a_threshold_from_before_the_loop_keeps_its_own_entries(name, backend):
    def step(w, x, count):
        return None, count + TWO_LARGEST[name](jnp.tanh(x @ w / 7))

    _, count = fr.unroll(step, normal(0, 50, 9), normal(1, 3, 20, 50), jnp.zeros((3, 9)), backend=backend)
    assert count.sum(-1).tolist() == [40] * 3


@pytest.mark.parametrize("backend", ["fused", "hoisted"])
def test_work_after_the_loop_sees_the_values_that_the_loop_saw(backend):
    def step(_, x, best):
        z = jnp.tanh(1.1 * x + 0.3)
        best = jnp.maximum(best, z)
        return (jnp.sort(best) == jnp.sort(z)).astype(x.dtype), best

    rising = jnp.cumsum(jnp.abs(normal(0, 3, 10, 7)) / 10 + 0.01, axis=1) - 1
    assert fr.unroll(step, None, rising, -jnp.ones((3, 7)), backend=backend)[0].all()


@pytest.mark.parametrize("extreme", ["max", "min"])
def test_an_indexed_extreme_keeps_its_gradient(extreme):
    def step(w, x, h):
        z = getattr(jnp.tanh(x @ w).at[:, 1:3], extreme)(0.2)
        return h, jnp.tanh(z - h / 3)

    arguments = step, normal(0, 40, 5) / 8, normal(1, 3, 6, 40), normal(2, 3, 5)
    assert_close(value_and_gradients(*arguments, backend="fused"), value_and_gradients(*arguments, **ORACLE))


def draw_in_a_branch(seed):
    def draw(seed):
        return jax.random.normal(jax.random.key(seed, impl="rbg"), (3,))

    return jax.lax.cond(seed > 1, draw, lambda seed: 2 * draw(seed), seed)


NOISE = {
    **{
        impl: lambda n, impl=impl: jax.random.normal(jax.random.split(jax.random.key(n, impl=impl))[1], (3,))
        for impl in ("threefry2x32", "rbg", "unsafe_rbg")
    },
    "branch": draw_in_a_branch,
    "bits": lambda n: jax.lax.rng_bit_generator(jnp.full(4, n, jnp.uint32), (3,))[1] / 2.0**32,
}


@pytest.mark.long
@pytest.mark.parametrize("name", NOISE)
def test_noise_from_any_generator_is_the_same_outside_the_loop(name):
    def step(_, seed, h):
        return h, h / 2 + NOISE[name](seed[0])

    arguments = step, None, jnp.arange(8).reshape(2, 4), jnp.zeros((2, 3))
    expected = jit(lambda: fr.unroll(*arguments, **ORACLE), ORACLE)()
    for backend in ("fused", "hoisted"):
        assert_close(fr.unroll(*arguments, backend=backend), expected)


@pytest.mark.parametrize("backend", ["auto", "hoisted"])
def test_factorisations_outside_the_loop_are_not_batched_on_a_cpu(backend):
    """Two large batches of them can deadlock in XLA's thread pool."""

    def step(h, x):
        return h / 2 + jnp.linalg.solve(x + 20 * jnp.eye(40), x[0]), jnp.linalg.eigvalsh(x + jnp.diag(h))

    arguments = step, normal(1, 40), normal(2, 53, 40, 40)
    compiled = jax.jit(lambda xs: fr.scan(*arguments[:2], xs, backend=backend)).lower(arguments[2]).compile()
    calls = [line for line in compiled.as_text().splitlines() if 'custom_call_target="lapack' in line]
    assert calls or backend == "auto" or jax.default_backend() != "cpu"  # Native code calls LAPACK by itself.
    assert not [call for call in calls if "f32[53," in call]
    assert_close(compiled(arguments[2]), jax.lax.scan(*arguments))


def test_a_generator_with_no_key_draws_at_every_step():
    ys, _ = fr.unroll(lambda _, x, h: (x + jax.lax.rng_uniform(0.0, 1.0, ()), h + x), None, jnp.zeros(5), 0.0)
    assert len(set(ys.tolist())) == 5


def likeliest(h, w):
    return (h @ w).argmax(-1)


def likeliest_in_a_branch(h, w):
    return jax.lax.cond(h.sum() > 0, likeliest, lambda h, w: likeliest(-h, w), h, w)


def votes_of_many_heads(h, w):
    heads = [h @ part for part in jnp.split(w, 20, 1)]
    best = sum(head.max(-1, keepdims=True) for head in heads) / 20
    return sum((head > best).sum(-1) for head in heads)


@pytest.mark.long
@pytest.mark.parametrize("read_out", [likeliest, likeliest_in_a_branch, votes_of_many_heads])
@pytest.mark.parametrize(("backend", "has_state"), [("fused", True), ("hoisted", True), ("auto", False)])
def test_a_wide_read_out_is_made_for_a_few_steps_at_a_time(backend, has_state, read_out):
    def step(p, x, h):
        new = jnp.tanh(x + h @ p["u"]) if has_state else x
        return read_out(new, p["w"]), new if has_state else h

    u, w, xs, h = (jax.ShapeDtypeStruct(s, "float32") for s in [(8, 8), (8, 20_000), (3, 16, 3001, 8), (16, 8)])
    run = jax.vmap(lambda p, xs, h: fr.unroll(step, p, xs, h if has_state else (), backend=backend), (None, 0, None))
    memory = jax.jit(run).lower({"u": u, "w": w}, xs, h).compile(UNOPTIMISED).memory_analysis()
    assert memory.temp_size_in_bytes < 4 * split.MEMORY_BUDGET  # all steps at once would take 11 GB


@pytest.mark.long
@pytest.mark.parametrize("backend", ["fused", "hoisted"])
@pytest.mark.parametrize("options", [{"reverse": True}, {"lengths": np.array([7, 3])}], ids=["reverse", "lengths"])
def test_a_loop_in_chunks_gives_the_same_values_and_gradients(monkeypatch, backend, options):
    def step(p, x, h):
        h = jnp.tanh(x + h @ p["u"] + p["b"])
        return jnp.cumsum(h @ p["w"], -1), h

    def gradients(**more):
        def loss(p, xs):
            results = jax.vmap(lambda xs: fr.unroll(step, p, xs, normal(0, 2, 3), **options, **more))(xs)
            return weighted_sum(results), results

        params = {"u": normal(1, 3, 3), "w": normal(2, 3, 4), "b": normal(3, 3)}
        return jit(jax.grad(loss, (0, 1), has_aux=True), more)(params, normal(4, 2, 2, 7, 3))

    monkeypatch.setattr(split.LoopSplit, "steps_at_once", 3)
    assert_close(gradients(backend=backend), gradients(**ORACLE))

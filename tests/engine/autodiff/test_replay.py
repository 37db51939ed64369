"""The gradient of a large state, which is made again from snapshots, against that of `lax.scan`."""

import functools

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import funcrnn as fr
from funcrnn.engine.graph.loop import SNAPSHOT_INTERVAL
from tests.support import ORACLE, UNOPTIMISED, assert_close, normal, value_and_gradients, weighted_sum

STEPS = 3 * SNAPSHOT_INTERVAL + 3
DECAY, GAIN, FIRST, XS = (
    np.asarray(normal(i, *shape)) for i, shape in enumerate([(16,), (16,), (2, 16, 16), (STEPS, 2, 16)])
)


def step(params, x, s):
    s = jax.nn.sigmoid(params[0]) * s + x[..., None] * jnp.cos(x)[..., None, :]
    return params[1] * jnp.einsum("bk,bkv->bv", x, s), s


def loss(scan, decay=DECAY, gain=GAIN, first=FIRST, xs=XS, **options):
    return weighted_sum(scan(lambda s, x: step((decay, gain), x, s)[::-1], first, xs, **options))


def gradient(scan, *arguments, **options):
    return jax.grad(functools.partial(loss, scan, **options), range(len(arguments)))(*arguments)


def replays(jaxpr):
    return any(getattr(e.params.get("loop"), "replayed", 0) for e in jaxpr.eqns) or any(
        map(replays, jex.subjaxprs(jaxpr))
    )


def both(array):
    return np.stack([array, array[::-1]])


PROGRAMS = {
    "a short last chunk": lambda scan: gradient(scan, DECAY, GAIN, FIRST, XS),
    "whole chunks": lambda scan: gradient(scan, DECAY, GAIN, FIRST, XS[: 3 * SNAPSHOT_INTERVAL]),
    "reverse": lambda scan: gradient(scan, DECAY, GAIN, FIRST, XS, reverse=True),
    "vmap of the state's weights": lambda scan: jax.vmap(functools.partial(gradient, scan))(both(DECAY)),
    "vmap of what the state ignores": lambda scan: jax.vmap(lambda gain: gradient(scan, DECAY, gain))(both(GAIN)),
    "vmap of the cotangents": lambda scan: jax.jacrev(lambda decay: loss(scan, decay) * DECAY[:2])(DECAY),
    "vmap inside the gradient": lambda scan: jax.grad(
        lambda decay: jax.vmap(lambda xs: loss(scan, decay, xs=xs))(both(XS)).sum()
    )(DECAY),
    "forward over reverse": lambda scan: jax.jvp(functools.partial(gradient, scan), (DECAY, GAIN), (GAIN, DECAY)),
    "reverse over reverse": lambda scan: jax.grad(lambda *a: weighted_sum(gradient(scan, *a, reverse=True)), (0, 2))(
        DECAY, GAIN, FIRST
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_replay(program, request):
    ours, theirs = (
        jax.jit(functools.partial(program, scan), compiler_options=UNOPTIMISED) for scan in (fr.scan, lax.scan)
    )
    assert "over reverse" in request.node.name or replays(ours.trace().jaxpr.jaxpr)
    assert_close(ours(), theirs())


def test_replay_with_padding_and_resets():
    rng = np.random.default_rng(0)
    options = {"mask": rng.random((STEPS, 2)) < 0.7, "resets": rng.random((STEPS, 2)) < 0.1, "time_major": True}
    arguments = step, (DECAY, GAIN), np.where(options["mask"][..., None], XS, np.nan), FIRST
    assert replays(jax.make_jaxpr(lambda: value_and_gradients(*arguments, **options))().jaxpr)
    assert_close(value_and_gradients(*arguments, **options), value_and_gradients(*arguments, **options, **ORACLE))


def test_a_scan_can_replay_too():
    """An exported program is differentiated before it is known that generated code is ruled out."""
    exported = jax.export.export(jax.jit(lambda: gradient(fr.scan, DECAY, GAIN, FIRST, XS, reverse=True)))()
    assert_close(exported.call(), gradient(lax.scan, DECAY, GAIN, FIRST, XS, reverse=True))

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcrnn as fr
from tests.interop.helpers import XS, assert_same, run
from tests.support import assert_close, normal, randomized

KEY = jax.random.key(0)
H, C = normal(1, 2, 4), normal(2, 2, 4)
FLAX_CELLS = [
    ("SimpleCell", {"activation_fn": jax.nn.relu}),
    ("GRUCell", {}),
    ("LSTMCell", {"gate_fn": jax.nn.hard_sigmoid, "activation_fn": jnp.sin}),
    ("OptimizedLSTMCell", {}),
]


def their_step(step, params, state):
    """The cell's own outputs and last state, from `unroll` and checked against a plain scan."""

    @jax.jit
    def both(params):
        last, ys = jax.lax.scan(lambda state, x: step(params, x, state)[::-1], state, XS.swapaxes(0, 1))
        return fr.unroll(step, params, XS, state), (ys.swapaxes(0, 1), last)

    unrolled, scanned = both(params)
    assert_close(unrolled, scanned)
    return scanned


def check(imported, theirs, lstm_state=None):
    """`lstm_state` turns their LSTM's state into (h, c)."""
    ys, state = run(*imported, XS, fr.LSTMState(H, C) if lstm_state else H)
    assert_close((ys, state), (theirs[0], fr.LSTMState(*lstm_state(theirs[1])) if lstm_state else theirs[1]))


def check_flax(name, imported, step, params):
    if "LSTM" in name:
        check(imported, their_step(step, params, (C, H)), reversed)
    else:
        check(imported, their_step(step, params, H))


@pytest.mark.parametrize(("name", "options"), FLAX_CELLS)
def test_linen_cells(name, options):
    cell = getattr(nn, name)(4, **options)
    variables = randomized(jax.eval_shape(cell.init, KEY, (C, H) if "LSTM" in name else H, XS[:, 0]))
    imported = fr.interop.from_module(cell, variables)
    assert_same(fr.interop.from_module(cell, variables["params"]), imported)
    boxed = jax.tree.map(lambda leaf: nn.Partitioned(leaf, (None,) * leaf.ndim), variables)
    assert_same(fr.interop.from_module(cell, boxed), imported)
    check_flax(name, imported, lambda variables, x, carry: cell.apply(variables, carry, x)[::-1], variables)


@pytest.mark.parametrize(("name", "options"), FLAX_CELLS)
def test_nnx_cells(name, options):
    from flax import nnx

    graph, params = nnx.split(nnx.eval_shape(lambda: getattr(nnx, name)(3, 4, rngs=nnx.Rngs(0), **options)))
    params = randomized(params)
    imported = fr.interop.from_module(nnx.merge(graph, params))
    with pytest.raises(ValueError, match="holds its own weights"):
        fr.interop.from_module(nnx.merge(graph, params), params)
    check_flax(name, imported, lambda params, x, carry: nnx.merge(graph, params)(carry, x)[::-1], params)


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("kind", [eqx.nn.GRUCell, eqx.nn.LSTMCell])
def test_equinox_cells(kind, use_bias):
    cell, lstm = randomized(jax.eval_shape(lambda: kind(3, 4, use_bias, key=KEY))), kind is eqx.nn.LSTMCell

    def step(cell, x, state):
        state = jax.vmap(cell)(x, state)
        return state[0] if lstm else state, state

    imported = fr.interop.from_module(cell)
    check(imported, their_step(step, cell, (H, C) if lstm else H), tuple if lstm else None)
    assert_same(fr.interop.from_arrays("equinox", *jax.tree.leaves(cell)), imported)


@pytest.mark.parametrize("kind", [hk.VanillaRNN, hk.GRU, hk.LSTM])
def test_haiku_cells(kind):
    made = []

    def call(x, state):
        made.append(kind(4))
        return made[-1](x, state)

    cell, state = hk.without_apply_rng(hk.transform(call)), hk.LSTMState(H, C) if kind is hk.LSTM else H
    params = randomized(jax.eval_shape(cell.init, KEY, XS[:, 0], state))
    imported = fr.interop.from_module(kind, params)
    check(imported, their_step(cell.apply, params, state), tuple if kind is hk.LSTM else None)
    assert_same(fr.interop.from_module(made[0], params | {"linear": {"w": H, "b": H[0]}}), imported)


def test_other_cells_and_parameters_are_refused():
    with pytest.raises(ValueError, match="MGUCell is not a built-in RNN, GRU or LSTM"):
        fr.interop.from_module(nn.MGUCell(4), {})
    with pytest.raises(ValueError, match="residual=True"):
        fr.interop.from_module(nn.SimpleCell(4, residual=True), {})
    with pytest.raises(ValueError, match="`params` must be this one cell's parameters"):
        fr.interop.from_module(nn.GRUCell(4))
    with pytest.raises(TypeError, match="use `from_module`"):
        fr.interop.load(nn.GRUCell(4))


class InLinen(nn.Module):
    layer: fr.Layer

    @nn.compact
    def __call__(self, xs):
        return fr.unroll(self.layer, self.param("rnn", self.layer.init, xs), xs)[0]


def in_nnx(layer, xs):
    from flax import nnx

    graph, params = nnx.split(fr.interop.as_nnx(layer, xs, rngs=nnx.Rngs(0)), nnx.Param)
    return params, lambda params: nnx.merge(graph, params)(xs)[0]


def in_linen(layer, xs):
    return InLinen(layer).init(KEY, xs), lambda variables: InLinen(layer).apply(variables, xs)


def in_equinox(layer, xs):
    params, rest = eqx.partition(fr.interop.as_equinox(layer, xs, key=KEY), eqx.is_array)
    return params, lambda params: jax.vmap(eqx.combine(params, rest))(xs)[0]


@pytest.mark.parametrize("wrapped", [in_nnx, in_linen, in_equinox])
def test_a_layer_learns_inside_another_librarys_model(wrapped):
    """The target is the input two steps back, which no layer without a trained recurrence can give."""
    xs, optimizer = normal(0, 16, 8, 1), optax.adam(0.03)

    @jax.jit
    def losses():
        params, outputs = wrapped(fr.stack(fr.gru(8), fr.affine(1)), xs)

        def step(carry, _):
            loss, grads = jax.value_and_grad(lambda p: jnp.mean((outputs(p)[:, 2:] - xs[:, :-2]) ** 2))(carry[0])
            updates, state = optimizer.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), loss

        return jax.lax.scan(step, (params, optimizer.init(params)), length=200)[1]

    first, *_, last = np.asarray(losses())
    assert first > 0.5
    assert last < 0.02

"""Places where the exact gradient would stop training for good."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcrnn as fr
from tests.cells.catalog import each
from tests.support import assert_close, normal, weighted_sum


def test_a_gain_past_the_bound_has_the_value_and_the_gradient_of_one_at_the_bound(backend):
    def results(cell, u):
        params, xs = {"w": normal(0, 2, 3), "b": normal(1, 3)}, normal(2, 2, 4, 2)
        return jax.value_and_grad(lambda u: weighted_sum(fr.unroll(cell, params | {"u": u}, xs, backend=backend)))(u)

    bounded, free = (fr.ind_rnn(3, activation="tanh", max_gain=bound) for bound in (0.75, None))
    past, at = np.array([[-9, 0.5, 0.8], [-0.75, 0.5, 0.75]], "float32")
    actual, expected = jax.jit(lambda: (results(bounded, past), results(free, at)))()
    assert_close(actual, expected)
    assert (abs(actual[1]) > 1e-2).all()


@pytest.mark.long
@each(
    [
        fr.lstm(4, layer_norm=True),
        fr.lstm(4, layer_norm=True, bias=False, coupled=True, peephole="diagonal", projection=3),
        fr.light_gru(4, layer_norm=True),
        fr.slstm(4),
    ]
)
def test_long_leading_silence_leaves_gradients_moderate(cell):
    xs = np.concatenate([np.zeros((2, 200, 3), "float32"), normal(0, 2, 4, 3)], 1)

    @jax.jit
    def gradients():
        params = cell.init(jax.random.key(0), xs)
        return jax.grad(lambda p: weighted_sum(fr.unroll(cell, p, xs, backend="fused")[0]))(params)

    assert all(0 < np.abs(leaf).max() < 1e6 for leaf in gradients().values())


def test_without_silence_a_layer_norm_lstm_has_its_exact_gradient_at_a_zero_state(float64):
    cell, x = fr.lstm(3, layer_norm=True), normal(0, 1, 2)
    params = {name: normal(1, *like.shape) for name, like in jax.eval_shape(cell.init, jax.random.key(0), x).items()}
    loss = jax.jit(jax.value_and_grad(lambda h: weighted_sum(cell.step(params, x, (h, 0 * h)))))
    nudge = jnp.array([[1e-8, 0, 0]])
    assert float(loss(0 * nudge)[1][0, 0]) == pytest.approx(float(loss(nudge)[0] - loss(-nudge)[0]) / 2e-8, rel=1e-4)

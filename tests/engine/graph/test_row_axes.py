import jax
import jax.numpy as jnp
import numpy as np
import pytest

from funcrnn.engine.graph.row_axes import RowAxes
from funcrnn.sequence.traced import TracedFunction

M = np.arange(9.0, dtype=np.float32).reshape(3, 3)
APART = {
    "products": (lambda a: jnp.einsum("ij,bi,bj->jb", M, a, a), 1),
    "reshapes": (lambda a: jnp.stack([a, a]).reshape(2, 1, 3, 3).squeeze(1).sum(0).T[None], 2),
    "along a row": (lambda a: jnp.pad(jnp.sort(a).cumsum(1)[:, ::-1], ((0, 0), (1, 0))), 0),
    "rules": (lambda a: jax.checkpoint(jax.nn.relu)(jax.nn.softmax(jax.lax.top_k(a, 2)[0])), 0),
    "columns": (lambda a: a[:, np.array([2, 0])].at[:, 1].set(a[:, 0]), 0),
    "look-up": (lambda a: jnp.asarray(M)[a.argmax(1)], 0),
    "own index": (lambda a: jnp.take_along_axis(a, a.argmin(1)[:, None], 1), 0),
    "own place": (jax.vmap(lambda row: row.at[row.argmax()].add(row[0])), 0),
    "convolution": (jax.vmap(lambda row: jnp.convolve(row, M[0], "same")), 0),
    "own solve": (lambda a: jnp.linalg.solve(a[:, :, None] * a[:, None] + M[None], a[..., None]), 0),
    "shared solve": (lambda a: jnp.linalg.solve(M, a.T), 1),
}
MIXING = {
    "mean": lambda a: a.mean(0),
    "transpose": lambda a: a + a.T,
    "product": lambda a: M @ a,
    "outer product": lambda a: a @ a.T,
    "reshape": lambda a: a.reshape(9),
    "roll": lambda a: jnp.roll(a, 1, 0),
    "shift": lambda a: jax.lax.pad(a, 0.0, ((1, -1, 0), (0, 0, 0))),
    "reverse": lambda a: a[::-1],
    "sum so far": lambda a: a.cumsum(0),
    "sort": lambda a: jnp.sort(a, 0),
    "top": lambda a: jax.lax.top_k(a.T, 3)[0],
    "shuffle": lambda a: a[np.array([2, 0, 1])],
    "scatter": lambda a: a.at[np.array([2, 0, 1])].add(a),
    "inside a rule": jax.checkpoint(lambda a: jax.nn.softmax(a, 0)),
    "solve": lambda a: jnp.linalg.solve(M, a),
    "solve by the rows": lambda a: jnp.linalg.solve(a, M),
    "iterative solve": lambda a: jax.scipy.sparse.linalg.cg(lambda v: v @ M, a)[0],
    "unknown": lambda a: jnp.fft.fft(a, axis=0),
}


def followed(function):
    traced = TracedFunction(function, M)
    axes = RowAxes(traced.graph, dict.fromkeys(traced.arguments, 0), rows=3)
    return axes.of.get(traced.graph.outputs[0]), axes.mixing


@pytest.mark.parametrize("name", APART)
def test_rows_are_followed_although_every_size_is_equal(name):
    function, axis = APART[name]
    assert followed(function) == (axis, set())


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_meet_are_noticed(name):
    assert followed(MIXING[name])[1]

"""Products with weights, and their derivatives. Sums are in float32 at least, whatever the operands' types."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from funcrnn.cell import Params


def sum_type(*arrays: Any) -> Any:
    """The type of states and sums."""
    return jax.dtypes.canonicalize_dtype(jnp.float64 if any(a.dtype == jnp.float64 for a in arrays) else jnp.float32)


def output_type(*arrays: Any) -> Any:
    """The promoted type, also where implicit promotion is switched off."""
    types = {jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays}
    return types.pop() if len(types) == 1 else sum_type(*arrays)


def widened(x: Array) -> Array:
    return jnp.asarray(x).astype(sum_type(x))


def along_rows(vector: Any, like: Array) -> Array:
    """A vector of features, repeated for every row of `like` and in its type."""
    return jnp.broadcast_to(jnp.asarray(vector).astype(like.dtype), like.shape)


def sum_rows(x: Array) -> Array:
    return widened(x).sum(tuple(range(x.ndim - 1)))


def plus_bias(a: Array, params: Params, name: str = "b") -> Array:
    """a + b, or `a` for a layer with no bias."""
    return a + along_rows(params[name], a) if name in params else a


def bias_gradient(da: Array, params: Params, name: str = "b") -> dict[str, Array]:
    return {name: sum_rows(da)} if name in params else {}


def dot(x: Array, w: Any) -> Array:
    """xW, for x (..., D) and W (D, N)."""
    if isinstance(w, DroppedRows):
        return dot(w.drop(x), w.weights)
    return _contract(x, (x.ndim - 1,), w, (0,), weights=w)


def dot_transposed(x: Array, w: Array) -> Array:
    """xWᵀ, for x (..., D) and W (N, D)."""
    return _contract(x, (x.ndim - 1,), w, (1,), weights=w)


def dot_backward(x: Array, w: Any, da: Array) -> tuple[Array, Any]:
    """The gradients of `dot`: dx = da Wᵀ and dW = xᵀ da."""
    if isinstance(w, DroppedRows):
        dx, dw = dot_backward(w.drop(x), w.weights, da)
        return w.drop(dx), DroppedRows(dw, jnp.zeros_like(w.keep))
    rows = tuple(range(x.ndim - 1))
    return dot_transposed(da, w), _contract(x, rows, da, rows, weights=w)


def join(blocks: list[Any]) -> Any:
    """Blocks of columns, side by side."""
    if isinstance(blocks[0], DroppedRows):
        return DroppedRows(join([block.weights for block in blocks]), blocks[0].keep)
    return jnp.concatenate(blocks, -1)


def split(a: Array, count: int) -> list[Array]:
    """Equal blocks of columns."""
    return jnp.split(a, count, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DroppedRows:
    """Recurrent weights as each sequence of a batch sees them under dropout: `h @ u` is `(keep * h) @ weights`.

    It stands in for the array, so that a cell's equations need not mention dropout and its carried state is not scaled.
    """

    weights: Array
    keep: Array

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    @property
    def dtype(self) -> Any:
        return self.weights.dtype

    def drop(self, h: Array) -> Array:
        return h * self.keep.astype(h.dtype)

    def astype(self, dtype: Any) -> DroppedRows:
        return DroppedRows(self.weights.astype(dtype), self.keep)

    def __getitem__(self, columns: Any) -> DroppedRows:
        return DroppedRows(self.weights[columns], self.keep)

    def __rmatmul__(self, h: Array) -> Array:
        return self.drop(h) @ self.weights


def _contract(a: Array, a_axes: tuple[int, ...], b: Array, b_axes: tuple[int, ...], *, weights: Array) -> Array:
    """Products are taken in the weights' type, unless that would round a float64 operand."""
    dtype = jnp.float64 if sum_type(a, b) == jnp.float64 else jax.dtypes.canonicalize_dtype(weights.dtype)
    return lax.dot_general(
        jnp.asarray(a).astype(dtype),
        jnp.asarray(b).astype(dtype),
        ((a_axes, b_axes), ((), ())),
        preferred_element_type=sum_type(a, b, weights),
    )

"""A matrix held in 8 bits, which stands in for the array in a tree of parameters."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

MARK = "funcrnn.quantized"
"""In a jaxpr, the matrix is `name[name=MARK](mul(convert_element_type(values), broadcast_in_dim(scales)))`."""

NO_GRADIENT = (
    "Parameters from `fr.quantize` are for inference, and have no gradient. "
    "Differentiate or train with the original parameters, and quantise the result."
)


def _on_array(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, self.array())
    return lambda self, *others: function(self.array(), *dequantized(others))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """The matrix `values * scales`: (D, N) 8-bit integers from -127 to 127, and a scale for each column.

    A step that `unroll` runs receives the array itself. Elsewhere this acts as the array, for operators, methods and
    `jax.numpy`.
    """

    values: Array
    scales: Array

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self.scales.dtype

    def array(self) -> Array:
        scales = lax.broadcast_in_dim(without_gradient(self.scales), self.shape, (*range(self.ndim - 2), self.ndim - 1))
        return checkpoint_name(lax.mul(lax.convert_element_type(self.values, scales.dtype), scales), MARK)

    __jax_array__ = array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(f"A quantised matrix has no attribute {name!r}.")
        return getattr(self.array(), name)

    def __len__(self) -> int:
        return self.shape[0]

    # In one `map`, the overloads of these would take pyright minutes.
    __getitem__, __pow__ = _on_array(operator.getitem), _on_array(operator.pow)
    __neg__, __abs__ = _on_array(operator.neg), _on_array(operator.abs)
    _ARITHMETIC = operator.matmul, operator.add, operator.sub, operator.mul, operator.truediv
    __matmul__, __add__, __sub__, __mul__, __truediv__ = map(_on_array, _ARITHMETIC)
    __rmatmul__, __radd__, __rsub__, __rmul__, __rtruediv__ = (_on_array(f, reflected=True) for f in _ARITHMETIC)


jax.export.register_pytree_node_serialization(
    Quantized, serialized_name="funcrnn.Quantized", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: ()
)


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def has_quantized(tree: Any) -> bool:
    return any(map(is_quantized, jax.tree.leaves(tree, is_leaf=is_quantized)))


def dequantized(tree: Any) -> Any:
    """The tree with an array in place of each quantised matrix."""
    if not has_quantized(tree):
        return tree
    return jax.tree.map(lambda leaf: leaf.array() if is_quantized(leaf) else leaf, tree, is_leaf=is_quantized)


@jax.custom_jvp
def without_gradient(tree: Any) -> Any:
    """The identity, whose derivative is an error."""
    return tree


@without_gradient.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(NO_GRADIENT)

"""`quantize`: a model's large matrices in 8 bits."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Layer, Params
from funcrnn.compose.paths import find_params, matches, path_of
from funcrnn.quantized import Quantized, is_quantized
from funcrnn.values import is_traced

_LARGEST_VALUE = 127
_SHORTEST_SIDE, _FEWEST_NUMBERS = 16, 1024


def quantize(params: Params, pattern: str = "*") -> Params:
    """The same tree with its large matrices in 8 bits, for inference: a quarter of the memory, and quicker products.

    A large matrix has at least 16 rows, 16 columns and 1,024 numbers. Each of its columns becomes integers from -127 to
    127, and one scale. Everything else is left as it is, and so are logarithms whose name ends in `_log`, such as
    Mamba's `a_log`. Whatever runs, saves or exports a model takes the result, and a cell of your own needs no change.
    Asking for a gradient is an error. So is a NaN or an infinity in such a matrix; under `jit`, its column becomes NaN.

    Args:
        params: any tree of parameters.
        pattern: the paths to consider, as in `find_params`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, xs = fr.gru(64), jnp.ones((2, 5, 3))
    >>> params = fr.quantize(cell.init(jax.random.key(0), xs))
    >>> list(fr.find_params(params, "u"))
    ['u/values', 'u/scales']
    >>> fr.unroll(cell, params, xs)[0].shape
    (2, 5, 64)
    """
    if not isinstance(pattern, str):
        raise TypeError(
            f"quantize takes the parameters, and then a pattern such as 'lstm_*'; received a {type(pattern).__name__} "
            "as the pattern. It needs no layer."
        )
    if isinstance(params, Layer):
        raise TypeError(f"quantize takes the parameters, and needs no layer; received {params!r}.")
    if pattern != "*":
        find_params(params, pattern)

    def convert(keys: Any, leaf: Any) -> Any:
        path = path_of(keys)
        chosen = _is_large_matrix(leaf) and matches(path, pattern) and not path.endswith("_log")
        if not chosen:
            return leaf
        matrix = _quantized(leaf)
        if not is_traced(matrix.scales) and not jnp.isfinite(matrix.scales).all():
            raise ValueError(
                f"8 bits cannot hold a NaN or an infinity, and the parameter {path!r} has one. If training diverged, "
                "quantise an earlier checkpoint. If the value is meant, pass a pattern that leaves this matrix out."
            )
        return matrix

    return jax.tree.map_with_path(convert, params, is_leaf=is_quantized)


def _is_large_matrix(leaf: Any) -> bool:
    shape = () if is_quantized(leaf) else getattr(leaf, "shape", ())
    large = len(shape) == 2 and min(shape) >= _SHORTEST_SIDE and shape[0] * shape[1] >= _FEWEST_NUMBERS
    return large and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize > 1


@jax.jit
def _quantized(matrix: Array) -> Quantized:
    wide = matrix.astype(jnp.float32) if matrix.dtype.itemsize < 4 else matrix
    exact = jnp.abs(wide).max(0, keepdims=True) / _LARGEST_VALUE
    # XLA's maximum over an axis may drop a NaN.
    exact = jnp.where(jnp.isfinite(wide).all(0, keepdims=True), exact, jnp.nan)
    scales = exact.astype(matrix.dtype)
    # A 16-bit scale is rounded up, so that the column's largest number still fits.
    scales = jnp.where(scales.astype(wide.dtype) < exact, jnp.nextafter(scales, jnp.inf), scales)
    values = jnp.round(wide / jnp.where(scales == 0, 1, scales.astype(wide.dtype)))
    return Quantized(jnp.clip(values, -_LARGEST_VALUE, _LARGEST_VALUE).astype(jnp.int8), scales[0])

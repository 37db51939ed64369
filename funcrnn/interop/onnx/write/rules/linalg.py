"""Factorisations of small matrices, as filters need. ONNX has none, so they come from `decompositions/`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from funcrnn.decompositions import table
from funcrnn.interop.errors import Refusal

MAX_SIZE = 32


def _if_small(name: str) -> Callable[..., Any]:
    function = table.DECOMPOSITIONS[name]

    @functools.wraps(function)
    def checked(a: Array, *others: Array, **params: Any) -> Any:
        is_square = name == "tridiagonal_solve" or a.shape[-1] == a.shape[-2]
        if not is_square or a.shape[-1] > MAX_SIZE:
            raise Refusal(
                f"ONNX cannot express a factorisation or a solve, but of square matrices up to {MAX_SIZE} wide"
            )
        if params.get("perturb_singular"):
            raise Refusal(f"ONNX cannot express `{name}` with perturb_singular=True")
        return function(a, *others, **params)

    return checked


# QR's decomposition shifts the bits of integers, which ONNX cannot.
DECOMPOSITIONS = {name: _if_small(name) for name in ("cholesky", "lu", "triangular_solve", "tridiagonal_solve")}

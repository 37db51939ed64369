"""Factorisations of small matrices, as filters need. ONNX has none, so they come from `decompositions/linalg.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from funcrnn.decompositions import table
from funcrnn.interop.errors import Refusal

MAX_SIZE = 32


def _if_small(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(a: Array, *others: Array, **params: Any) -> Any:
        if a.shape[-1] != a.shape[-2] or a.shape[-1] > MAX_SIZE:
            raise Refusal(
                f"ONNX cannot express a factorisation or a solve, but of square matrices up to {MAX_SIZE} wide"
            )
        return function(a, *others, **params)

    return checked


DECOMPOSITIONS = {name: _if_small(table.DECOMPOSITIONS[name]) for name in ("cholesky", "lu", "triangular_solve")}
DECOMPOSITIONS["lu_pivots_to_permutation"] = table.DECOMPOSITIONS["lu_pivots_to_permutation"]

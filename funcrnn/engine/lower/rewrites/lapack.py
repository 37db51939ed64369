"""Factorisations by the LAPACK routines that JAX itself calls. Each takes a primitive's operands and parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from funcrnn.decompositions import householder, linalg
from funcrnn.engine.lower.rules import routines
from funcrnn.engine.program.unfit import Unfit
from funcrnn.engine.runtime import handlers

Result = tuple[tuple[int, ...], Any]
"""The shape and the type of a result for one matrix."""

_STATUS: Result = ((), np.int32)


def _call(name: str, arguments: Sequence[Array], results: Sequence[Result], **attributes: Any) -> list[Array]:
    """Runs a routine on each matrix of a batch. LAPACK has columns first, and the parts of a number side by side."""
    from jaxlib import lapack  # on first use: it loads a large library

    batch = max(arguments, key=lambda array: array.ndim).shape[:-2]
    handler = lapack.prepare_lapack_call(f"{name}_ffi", arguments[0].dtype)
    given = [jax.ShapeDtypeStruct(array.shape[len(batch) :], array.dtype) for array in arguments]
    taken = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]
    codes = {key: np.uint8(ord(value)) if isinstance(value, str) else value for key, value in attributes.items()}
    settings = handlers.settings_of(handler, given, taken, codes, math.prod(batch))

    def laid_out(array: Array) -> Array:
        array = array.mT if array.ndim == len(batch) + 2 else array
        return jnp.stack([array.real, array.imag], -1) if _is_complex(array) else array

    def restored(array: Array, like: jax.ShapeDtypeStruct) -> Array:
        array = lax.complex(array[..., 0], array[..., 1]) if _is_complex(like) else array
        return array.mT if like.ndim == 2 else array

    types = [jax.eval_shape(laid_out, jax.ShapeDtypeStruct((*batch, *like.shape), like.dtype)) for like in taken]
    # A call takes a microsecond or more, and handing one to another thread less.
    made = routines.call("handler", list(map(laid_out, arguments)), types, settings, is_divisible=math.prod(batch) > 1)
    return list(map(restored, made, taken))


def _checked(name: str, arguments: Sequence[Array], results: Sequence[Result], **attributes: Any) -> list[Array]:
    """For a routine that says whether it failed. As in JAX, its results are then NaN."""
    *arrays, status = _call(name, arguments, [*results, _STATUS], **attributes)

    def or_nan(array: Array) -> Array:
        if array.dtype.kind == "i":
            return array
        succeeded = jnp.expand_dims(status == 0, tuple(range(status.ndim, array.ndim)))
        return jnp.where(succeeded, array, complex(np.nan, np.nan) if _is_complex(array) else np.nan)

    return list(map(or_nan, arrays))


def _is_complex(array: Any) -> bool:
    return array.dtype.kind == "c"


def _like(a: Array) -> Result:
    return a.shape[-2:], a.dtype


def _real_type(a: Array) -> np.dtype:
    return np.finfo(a.dtype).dtype


def _triangle(lower: bool) -> str:
    return "L" if lower else "U"


def _cholesky(a: Array) -> list[Array]:
    return _checked("potrf", [a], [_like(a)], uplo="L")


def _lu(a: Array) -> list[Array]:
    packed, pivots, _ = _call("getrf", [a], [_like(a), ((min(a.shape[-2:]),), np.int32), _STATUS])
    return [packed, pivots - 1, linalg.pivots_to_permutation(pivots - 1, permutation_size=a.shape[-2])]


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> list[Array]:
    return _call(
        "trsm",
        [a.conj() if conjugate_a else a, b],
        [_like(b)],
        side="L" if left_side else "R",
        uplo=_triangle(lower),
        trans_x="T" if transpose_a else "N",
        diag="U" if unit_diagonal else "N",
    )


def _tridiagonal_solve(*arrays: Array, perturb_singular: bool = False) -> Array:
    if perturb_singular:
        raise Unfit("`tridiagonal_solve` is asked to perturb a singular matrix")
    *diagonals, b = arrays
    return _checked("gtsv", arrays, [*((d.shape[-1:], d.dtype) for d in diagonals), _like(b)])[-1]


def _geqrf(a: Array) -> list[Array]:
    return _call("geqrf", [a], [_like(a), ((min(a.shape[-2:]),), a.dtype)])


def _geqp3(a: Array, order: Array) -> list[Array]:
    return _call("geqp3", [a, order], [_like(a), (a.shape[-1:], np.int32), ((min(a.shape[-2:]),), a.dtype)])


def _householder_product(a: Array, taus: Array) -> Array:
    return _call("ungqr" if _is_complex(a) else "orgqr", [a, taus], [_like(a)])[0]


def _ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> list[Array]:
    name = "unmqr" if _is_complex(a) else "ormqr"
    return _call(name, [a, taus, c], [_like(c)], left=np.bool_(left), transpose=np.bool_(transpose))


def _qr(a: Array, *, full_matrices: bool, pivoting: bool = False) -> list[Array]:
    if not pivoting:
        packed, taus = _geqrf(a)
        return householder.unpacked(packed, taus, full_matrices, _householder_product)
    packed, order, taus = _geqp3(a, jnp.zeros((*a.shape[:-2], a.shape[-1]), np.int32))
    return [*householder.unpacked(packed, taus, full_matrices, _householder_product), order - 1]


def _eigh(a: Array, *, lower: bool, subset_by_index: Any = None, algorithm: Any = None, **_: Any) -> list[Array]:
    if subset_by_index not in (None, (0, a.shape[-1])) or (algorithm is not None and algorithm.name != "QR"):
        raise Unfit("`eigh` is asked for what LAPACK does not do")
    results = [_like(a), (a.shape[-1:], _real_type(a))]
    return _checked("heevd" if _is_complex(a) else "syevd", [a], results, mode="V", uplo=_triangle(lower))


def _svd(
    a: Array, *, full_matrices: bool = True, compute_uv: bool, subset_by_index: Any = None, algorithm: Any = None
) -> list[Array]:
    (height, width), rank = a.shape[-2:], min(a.shape[-2:])
    names = {"DEFAULT": "gesdd", "DIVIDE_AND_CONQUER": "gesdd", "QR": "gesvd"}
    name = names.get(algorithm.name if algorithm else "DEFAULT")
    if subset_by_index not in (None, (0, rank)) or name is None:
        raise Unfit("`svd` is asked for what LAPACK does not do")
    left, right = ((height, height), (width, width)) if full_matrices else ((height, rank), (rank, width))
    results = [_like(a), ((rank,), _real_type(a)), (left, a.dtype), (right, a.dtype)]
    _, values, *vectors = _checked(name, [a], results, mode=("A" if full_matrices else "S") if compute_uv else "N")
    return [values, *vectors] if compute_uv else [values]


def _eigenvalues(a: Array) -> list[Result]:
    """Those of a real matrix come as two real arrays."""
    return [(a.shape[-1:], a.dtype)] * (1 if _is_complex(a) else 2)


def _eig(a: Array, *, compute_left_eigenvectors: bool, compute_right_eigenvectors: bool, **_: Any) -> list[Array]:
    vectors = a.shape[-2:], np.result_type(a.dtype, np.complex64)
    *values, left, right = _checked(
        "geev",
        [a],
        [*_eigenvalues(a), vectors, vectors],
        compute_left="V" if compute_left_eigenvectors else "N",
        compute_right="V" if compute_right_eigenvectors else "N",
    )
    values = values if _is_complex(a) else [lax.complex(*values)]
    return [*values, *[left] * compute_left_eigenvectors, *[right] * compute_right_eigenvectors]


def _schur(a: Array, *, compute_schur_vectors: bool, sort_eig_vals: bool) -> list[Array]:
    if sort_eig_vals:
        raise Unfit("`schur` is asked to sort its eigenvalues")
    results = [_like(a), _like(a), *_eigenvalues(a), _STATUS]
    form, vectors, *_ = _checked("gees", [a], results, mode="V" if compute_schur_vectors else "N", sort="N")
    return [form, vectors] if compute_schur_vectors else [form]


def _hessenberg(a: Array) -> list[Array]:
    size = a.shape[-1]
    return _checked("gehrd", [a], [_like(a), ((size - 1,), a.dtype)], low=np.int32(1), high=np.int32(size))


def _tridiagonal(a: Array, *, lower: bool) -> list[Array]:
    size, real = a.shape[-1], _real_type(a)
    results = [_like(a), ((size,), real), ((size - 1,), real), ((size - 1,), a.dtype)]
    return _checked("hetrd" if _is_complex(a) else "sytrd", [a], results, uplo=_triangle(lower))


ROUTINES: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "eig": _eig,
    "eigh": _eigh,
    "geqrf": _geqrf,
    "hessenberg": _hessenberg,
    "householder_product": _householder_product,
    "lu": _lu,
    "ormqr": _ormqr,
    "qr": _qr,
    "schur": _schur,
    "svd": _svd,
    "triangular_solve": _triangular_solve,
    "tridiagonal": _tridiagonal,
    "tridiagonal_solve": _tridiagonal_solve,
}

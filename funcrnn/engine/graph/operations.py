"""What the engine knows about JAX's primitives: their families, and the parameters that it takes into account."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

PLAIN_CALLS = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr"})
REMAT_CALLS = frozenset({"remat2", "checkpoint", "remat"})
# These carry derivative rules, so they are opened only once no more derivatives can be taken.
ALL_CALLS = PLAIN_CALLS | REMAT_CALLS | {"custom_jvp_call", "custom_vjp_call", "call_hi_primitive"}

IDENTITIES = frozenset({"copy", "copy_p", "stop_gradient", "pvary", "reshard", "name"})
REARRANGING = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "unstack", "rev", "tile"}
    | {"concatenate", "stack", "pad"}
)
TRANSCENDENTAL = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos", "tan", "pow"}
)
ARITHMETIC = TRANSCENDENTAL | (
    {"add", "add_any", "sub", "mul", "div", "sqrt", "rsqrt", "square", "integer_pow"}
    | {"fmuladd", "one_minus_square", "polynomial"}
)
DISCONTINUOUS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "sign", "floor", "ceil", "is_finite"})
"""The last bit of an operand can change the whole result."""
ELEMENTWISE = (IDENTITIES | ARITHMETIC | DISCONTINUOUS) | (
    {"neg", "abs", "max", "min", "clamp", "select_n", "not", "and", "or", "xor", "convert_element_type"}
)
FUSIBLE = ELEMENTWISE | REARRANGING
REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and"})
INDEXING = frozenset({"gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add"})
FACTORISATIONS = frozenset(
    {"lu", "cholesky", "triangular_solve", "tridiagonal_solve", "qr", "geqrf", "geqp3", "householder_product", "ormqr"}
    | {"eig", "eigh", "svd", "schur", "hessenberg", "tridiagonal"}
)
EXACT = (ELEMENTWISE - ARITHMETIC) | REARRANGING | (REDUCTIONS - {"reduce_sum"}) | (INDEXING - {"scatter-add"})
"""The same operands give the same bits, whoever computes it."""

_HINTS = ("indices_are_sorted", "unique_indices")
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(ELEMENTWISE, ()),
    **dict.fromkeys(REDUCTIONS, ("axes",)),
    "pvary": ("axes",),
    "reshard": ("concrete_mesh", "dst_sharding"),
    "name": ("name",),
    "mul": ("out_dtype",),
    "integer_pow": ("y",),
    "polynomial": ("unroll",),
    "convert_element_type": ("new_dtype", "weak_type"),
    "broadcast_in_dim": ("shape", "broadcast_dimensions"),
    "reshape": ("new_sizes",),
    "squeeze": ("dimensions",),
    "transpose": ("permutation",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "split": ("axis", "sizes"),
    "unstack": ("axis",),
    "rev": ("dimensions",),
    "tile": ("reps",),
    "concatenate": ("dimension",),
    "stack": ("axis",),
    "pad": ("padding_config",),
    "dot_general": ("dimension_numbers", "precision", "preferred_element_type"),
    "gather": ("dimension_numbers", "slice_sizes", "mode", "fill_value", *_HINTS),
    "dynamic_slice": ("slice_sizes",),
    "dynamic_update_slice": (),
    "scatter": ("dimension_numbers", "mode", "update_consts", *_HINTS),
    **{
        f"scatter{joint}{name}": ("dimension_numbers", "mode", "update_consts", "update_jaxpr", *_HINTS)
        for name in ("add", "sub", "mul", "min", "max")
        for joint in "-_"
    },
    **dict.fromkeys(("rem", "cbrt", "nextafter", "atan2", "asin", "acos", "atan", "sinh", "cosh", "asinh"), ()),
    **dict.fromkeys(("acosh", "atanh", "erf_inv", "lgamma", "digamma", "real", "imag", "complex"), ()),
    **dict.fromkeys(("reduce_prod", "reduce_xor"), ("axes",)),
    **dict.fromkeys(("argmax", "argmin"), ("axes", "index_dtype")),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), ("axis", "reverse")),
    **dict.fromkeys(
        ("reduce_window_sum", "reduce_window_max", "reduce_window_min"),
        ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"),
    ),
    **dict.fromkeys(("lu", "cholesky"), ()),
    "round": ("rounding_method",),
    "iota": ("dtype", "shape", "dimension"),
    "bitcast_convert_type": ("new_dtype",),
    "sort": ("dimension", "is_stable", "num_keys"),
    "top_k": ("k", "axis", "is_stable"),
    "fft": ("fft_type", "fft_lengths"),
    "triangular_solve": ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"),
    "conv_general_dilated": (
        *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers", "feature_group_count"),
        *("batch_group_count", "precision", "preferred_element_type"),
    ),
}
_PLACEMENT = ("sharding", "out_sharding")


def full_name(primitive: str, params: Mapping[str, Any]) -> str:
    """The primitive's name, and after it any parameter that is set and is not listed here.

    Rules and analyses go by this name, so none mistakes `scatter[update_jaxpr]`, which is `.at[].apply`, for `scatter`.
    """
    if primitive not in _PARAMETERS:
        return primitive
    known = (*_PARAMETERS[primitive], *_PLACEMENT)
    unknown = [name for name, value in params.items() if value is not None and name not in known]
    return f"{primitive}[{', '.join(unknown)}]" if unknown else primitive

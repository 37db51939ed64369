"""What funcrnn knows about each of JAX's primitives: its family, its parameters, and how to write it in simpler ones.

A target uses a rule of its own where it has one, and otherwise the decomposition. So a new elementwise primitive
needs only a row here. One with `own_maths` needs a function for the CPU and one for CUDA as well.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from funcrnn.decompositions import elementwise, householder, linalg, special, tridiagonal


class Family(enum.Enum):
    IDENTITY = "gives its operand"
    REARRANGING = "moves elements to places that are known while tracing"
    CHOOSING = "elementwise, with no rounding error"
    JUMPING = "elementwise, with no rounding error; the last bit of an operand can change the whole result"
    ARITHMETIC = "elementwise, and rounded"
    FUNCTION = "elementwise, rounded, and some tens of instructions long"
    REDUCTION = "combines the elements along some axes"
    INDEXING = "reads or writes at places that are computed"
    FACTORISATION = "what LAPACK does on a CPU"
    OTHER = "anything else"


class Primitive(NamedTuple):
    """Attributes:
    parameters: those that the rules take into account. If any other is set, no rule applies.
    decomposition: the same in simpler primitives, as a function of the operands and those of `parameters` that are set.
    own_maths: whether it is an operation of the tensor program, with a function in each target's maths.
    """

    family: Family
    parameters: tuple[str, ...] = ()
    decomposition: Callable[..., Any] | None = None
    own_maths: bool = False


def _each(names: str, family: Family, *parameters: str, own_maths: bool = False) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), Primitive(family, parameters, own_maths=own_maths))


_HINTS = ("indices_are_sorted", "unique_indices")
_SCATTER = ("dimension_numbers", "mode", "update_consts", *_HINTS)
_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
_PRODUCT = ("dimension_numbers", "precision", "preferred_element_type")
_CONVOLUTION = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count")
_TRIANGLE = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
_EIGENVECTORS = ("compute_left_eigenvectors", "compute_right_eigenvectors", "enable_eigvec_derivs")

PRIMITIVES: dict[str, Primitive] = {
    **_each("copy copy_p stop_gradient", Family.IDENTITY),
    "name": Primitive(Family.IDENTITY, ("name",)),
    "pvary": Primitive(Family.IDENTITY, ("axes",)),
    "reshard": Primitive(Family.IDENTITY, ("concrete_mesh", "dst_sharding")),
    #
    "broadcast_in_dim": Primitive(Family.REARRANGING, ("shape", "broadcast_dimensions")),
    "concatenate": Primitive(Family.REARRANGING, ("dimension",)),
    "pad": Primitive(Family.REARRANGING, ("padding_config",)),
    "reshape": Primitive(Family.REARRANGING, ("new_sizes",)),
    "slice": Primitive(Family.REARRANGING, ("start_indices", "limit_indices", "strides")),
    "split": Primitive(Family.REARRANGING, ("axis", "sizes")),
    "tile": Primitive(Family.REARRANGING, ("reps",)),
    "transpose": Primitive(Family.REARRANGING, ("permutation",)),
    **_each("rev squeeze", Family.REARRANGING, "dimensions"),
    **_each("stack unstack", Family.REARRANGING, "axis"),
    #
    **_each("neg abs max min select_n not and or xor", Family.CHOOSING),
    **_each("shift_left shift_right_logical shift_right_arithmetic population_count clz", Family.CHOOSING),
    "clamp": Primitive(Family.CHOOSING, (), elementwise.clamp),
    "convert_element_type": Primitive(Family.CHOOSING, ("new_dtype", "weak_type")),
    #
    **_each("eq lt le gt ge sign floor ceil", Family.JUMPING),
    **_each("rem nextafter", Family.JUMPING, own_maths=True),
    "ne": Primitive(Family.JUMPING, (), elementwise.ne),
    "is_finite": Primitive(Family.JUMPING, (), elementwise.is_finite),
    "round": Primitive(Family.JUMPING, ("rounding_method",)),
    #
    **_each("add add_any sub div sqrt", Family.ARITHMETIC),
    "mul": Primitive(Family.ARITHMETIC, ("out_dtype",)),
    "fmuladd": Primitive(Family.ARITHMETIC, (), elementwise.fmuladd),
    "integer_pow": Primitive(Family.ARITHMETIC, ("y",), elementwise.integer_pow),
    "one_minus_square": Primitive(Family.ARITHMETIC, (), elementwise.one_minus_square),
    "polynomial": Primitive(Family.ARITHMETIC, ("unroll",), elementwise.polynomial),
    "rsqrt": Primitive(Family.ARITHMETIC, (), elementwise.rsqrt),
    "square": Primitive(Family.ARITHMETIC, (), elementwise.square),
    #
    **_each("exp exp2 expm1 log log2 log1p pow cbrt logistic", Family.FUNCTION, own_maths=True),
    **_each("sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh", Family.FUNCTION, own_maths=True),
    **_each("erf erfc erf_inv lgamma digamma", Family.FUNCTION, own_maths=True),
    "bessel_i0e": Primitive(Family.FUNCTION, (), special.bessel_i0e),
    "bessel_i1e": Primitive(Family.FUNCTION, (), special.bessel_i1e),
    "sinpi": Primitive(Family.FUNCTION, (), special.sinpi),
    "cospi": Primitive(Family.FUNCTION, (), special.cospi),
    "atanpi": Primitive(Family.FUNCTION, (), special.atanpi),
    "polygamma": Primitive(Family.FUNCTION, (), special.polygamma),
    "zeta": Primitive(Family.FUNCTION, (), special.zeta),
    #
    **_each("reduce_sum reduce_max reduce_min reduce_or reduce_and", Family.REDUCTION, "axes"),
    #
    "dynamic_slice": Primitive(Family.INDEXING, ("slice_sizes",)),
    "dynamic_update_slice": Primitive(Family.INDEXING),
    "gather": Primitive(Family.INDEXING, ("dimension_numbers", "slice_sizes", "mode", "fill_value", *_HINTS)),
    "scatter": Primitive(Family.INDEXING, _SCATTER),
    "scatter-add": Primitive(Family.INDEXING, (*_SCATTER, "update_jaxpr")),
    #
    "cholesky": Primitive(Family.FACTORISATION, (), linalg.cholesky),
    "geqrf": Primitive(Family.FACTORISATION, (), householder.geqrf),
    "householder_product": Primitive(Family.FACTORISATION, (), householder.product),
    "lu": Primitive(Family.FACTORISATION, (), linalg.lu),
    "qr": Primitive(Family.FACTORISATION, ("pivoting", "full_matrices", "use_magma"), householder.qr),
    "triangular_solve": Primitive(Family.FACTORISATION, _TRIANGLE, linalg.triangular_solve),
    "tridiagonal_solve": Primitive(Family.FACTORISATION, ("perturb_singular",), tridiagonal.solve),
    "eig": Primitive(Family.FACTORISATION, _EIGENVECTORS),
    "eigh": Primitive(Family.FACTORISATION, ("lower", "sort_eigenvalues", "subset_by_index", "algorithm")),
    "hessenberg": Primitive(Family.FACTORISATION),
    "ormqr": Primitive(Family.FACTORISATION, ("left", "transpose")),
    "schur": Primitive(Family.FACTORISATION, ("compute_schur_vectors", "sort_eig_vals")),
    "svd": Primitive(Family.FACTORISATION, ("full_matrices", "compute_uv", "subset_by_index", "algorithm")),
    "tridiagonal": Primitive(Family.FACTORISATION, ("lower",)),
    #
    **_each("real imag complex", Family.OTHER),
    **_each("reduce_prod reduce_xor", Family.OTHER, "axes"),
    **_each("argmax argmin", Family.OTHER, "axes", "index_dtype"),
    **_each("cumsum cumprod cummax cummin cumlogsumexp", Family.OTHER, "axis", "reverse"),
    **_each("reduce_window_sum reduce_window_max reduce_window_min", Family.OTHER, *_WINDOW),
    # JAX has spelled these in both ways.
    **_each("scatter-sub scatter-mul scatter-min scatter-max", Family.OTHER, *_SCATTER, "update_jaxpr"),
    **_each("scatter_add scatter_sub scatter_mul scatter_min scatter_max", Family.OTHER, *_SCATTER, "update_jaxpr"),
    "bitcast_convert_type": Primitive(Family.OTHER, ("new_dtype",)),
    "conv_general_dilated": Primitive(Family.OTHER, (*_PRODUCT, *_CONVOLUTION)),
    "dot_general": Primitive(Family.OTHER, _PRODUCT),
    "fft": Primitive(Family.OTHER, ("fft_type", "fft_lengths")),
    "iota": Primitive(Family.OTHER, ("dtype", "shape", "dimension")),
    "lu_pivots_to_permutation": Primitive(Family.OTHER, ("permutation_size",), linalg.pivots_to_permutation),
    "sort": Primitive(Family.OTHER, ("dimension", "is_stable", "num_keys")),
    "top_k": Primitive(Family.OTHER, ("k", "axis", "is_stable")),
}
DECOMPOSITIONS = {name: row.decomposition for name, row in PRIMITIVES.items() if row.decomposition}
WITH_OWN_MATHS = tuple(name for name, row in PRIMITIVES.items() if row.own_maths)


def names_in(*families: Family) -> frozenset[str]:
    return frozenset(name for name, row in PRIMITIVES.items() if row.family in families)


def decomposed(name: str, params: Mapping[str, Any], *operands: Any) -> Any:
    """The results of a primitive's decomposition, given all the parameters that JAX gave the primitive."""
    settings = {key: params[key] for key in PRIMITIVES[name].parameters if params.get(key) is not None}
    return DECOMPOSITIONS[name](*operands, **settings)

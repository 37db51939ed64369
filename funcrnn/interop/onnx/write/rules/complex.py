"""Complex primitives on pairs of real arrays, with the arithmetic of `decompositions/complex.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from funcrnn.decompositions.complex import FUNCTIONS, convert, fft, multiply, power
from funcrnn.interop.errors import Refusal

MAX_FFT = 4096


class Pair(NamedTuple):
    re: Any
    im: Any


# These act on the real parts and on the imaginary parts alike.
_LINEAR = """add add_any sub neg select_n reduce_sum cumsum broadcast_in_dim reshape squeeze transpose concatenate split
    stack unstack tile slice rev pad gather scatter dynamic_slice dynamic_update_slice copy copy_p stop_gradient name"""
_BILINEAR = ("mul", "dot_general", "conv_general_dilated")


def _fft(x: Any, *, fft_type: Any, fft_lengths: Any) -> Any:
    if len(fft_lengths) != 1 or fft_lengths[0] > MAX_FFT:
        raise Refusal(f"ONNX cannot express a Fourier transform over several axes, or of more than {MAX_FFT} points")
    return fft(x, fft_type=fft_type, fft_lengths=fft_lengths)


def on_pairs(primitive: Any, params: dict[str, Any], outputs: list[Any]) -> Callable[..., Any]:
    """The primitive as a function that takes and gives a `Pair` for each complex array."""
    name, dtype = primitive.name, outputs[0].dtype

    def converted(x: Any) -> Any:
        return convert(x, dtype, _real(dtype) if dtype.kind == "c" else dtype)

    functions = FUNCTIONS | {
        "convert_element_type": converted,
        "integer_pow": lambda z: power(z, params["y"]),
        "fft": lambda x: _fft(x, **params),
    }
    if name in functions and name not in _BILINEAR:
        return lambda *operands: Pair(*functions[name](*operands)) if dtype.kind == "c" else functions[name](*operands)
    if name not in (*_LINEAR.split(), *_BILINEAR, "scatter-add") or (name == "scatter" and params["update_jaxpr"]):
        raise Refusal(f"ONNX cannot express the operation `{name}` on complex numbers")

    def on_parts(take: Callable[[Any], Any], *arrays: Any) -> Any:
        if name == "scatter-add":
            x, indices, updates = arrays
            return lax.scatter_add(x, indices, updates, params["dimension_numbers"], mode=params["mode"])
        own = {key: _real(params[key]) for key in ("preferred_element_type", "out_dtype") if params.get(key)}
        own |= {"fill_value": float(take(params["fill_value"]))} if params.get("fill_value") is not None else {}
        return primitive.bind(*arrays, **params | own)

    def linear(*operands: Any) -> Any:
        re, im = (
            on_parts(take, *(x[k] if isinstance(x, Pair) else x for x in operands))
            for k, take in enumerate((np.real, np.imag))
        )
        return list(map(Pair, re, im)) if primitive.multiple_results else Pair(re, im)

    def bilinear(a: Any, b: Any) -> Pair:
        return Pair(*multiply(converted(a), converted(b), functools.partial(on_parts, np.real)))

    return bilinear if name in _BILINEAR else linear


def _real(dtype: Any) -> Any:
    return jnp.finfo(dtype).dtype

"""Complex arithmetic on pairs of real arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from funcrnn.interop.errors import Refusal

MAX_FFT = 4096


class Pair(NamedTuple):
    re: Any
    im: Any


# These act on the real parts and on the imaginary parts alike.
_LINEAR = """add add_any sub neg select_n reduce_sum cumsum broadcast_in_dim reshape squeeze transpose concatenate split
    stack unstack tile slice rev pad gather scatter dynamic_slice dynamic_update_slice copy copy_p stop_gradient name"""
_BILINEAR = ("mul", "dot_general", "conv_general_dilated")


def _times(a: Pair, b: Pair, product: Callable[[Any, Any], Any] = jnp.multiply) -> Pair:
    return Pair(product(a.re, b.re) - product(a.im, b.im), product(a.re, b.im) + product(a.im, b.re))


def _over(a: Pair, b: Pair) -> Pair:
    length = jnp.hypot(*b)
    return Pair(*(part / length for part in _times(a, Pair(b.re / length, -b.im / length))))


def _polar(length: Any, angle: Any) -> Pair:
    return Pair(length * jnp.cos(angle), length * jnp.sin(angle))


def _exp(z: Pair) -> Pair:
    return _polar(jnp.exp(z.re), z.im)


def _log(z: Pair) -> Pair:
    return Pair(jnp.log(jnp.hypot(*z)), jnp.arctan2(z.im, z.re))


def _power(z: Pair, *, y: int) -> Pair:
    one = Pair(jnp.ones_like(z.re), jnp.zeros_like(z.re))
    power = functools.reduce(_times, [z] * abs(y), one)
    return _over(one, power) if y < 0 else power


def _tanh(z: Pair) -> Pair:
    re, im = jnp.tanh(z.re), jnp.tan(z.im)
    return _over(Pair(re, im), Pair(jnp.ones_like(re), re * im))


def _fft(x: Any, *, fft_type: Any, fft_lengths: Any) -> Any:
    """As a product with the transforms of the unit vectors."""
    if len(fft_lengths) != 1 or fft_lengths[0] > MAX_FFT:
        raise Refusal(f"ONNX cannot express a Fourier transform over several axes, or of more than {MAX_FFT} points")
    parts = x if isinstance(x, Pair) else (x,)
    transform, units = getattr(np.fft, fft_type.name.lower()), np.eye(parts[0].shape[-1])
    matrices = [transform(unit * units, fft_lengths[0]) for unit in (1, 1j)[: len(parts)]]
    re, im = (
        sum(p @ take(m).astype(p.dtype) for p, m in zip(parts, matrices, strict=True)) for take in (np.real, np.imag)
    )
    return Pair(re, im) if np.iscomplexobj(matrices[0]) else re


def _convert(x: Any, *, new_dtype: Any) -> Any:
    if not jnp.issubdtype(new_dtype, jnp.complexfloating):
        return (x.re != 0) | (x.im != 0) if new_dtype == jnp.bool_ else x.re.astype(new_dtype)
    return Pair(*(part.astype(_real(new_dtype)) for part in (x if isinstance(x, Pair) else (x, jnp.zeros_like(x)))))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": lambda re, im: Pair(*jnp.broadcast_arrays(re, im)),
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "conj": lambda z, **_: Pair(z.re, -z.im) if isinstance(z, Pair) else Pair(z, jnp.zeros_like(z)),
    "abs": lambda z: jnp.hypot(*z),
    "eq": lambda a, b: (a.re == b.re) & (a.im == b.im),
    "ne": lambda a, b: (a.re != b.re) | (a.im != b.im),
    "div": _over,
    "exp": _exp,
    "expm1": lambda z: Pair(jnp.expm1(z.re) * jnp.cos(z.im) - 2 * jnp.sin(z.im / 2) ** 2, _exp(z).im),
    "log": _log,
    "sqrt": lambda z: _polar(jnp.sqrt(jnp.hypot(*z)), jnp.arctan2(z.im, z.re) / 2),
    "square": lambda z: _times(z, z),
    "integer_pow": _power,
    "sign": lambda z: Pair(*(part / jnp.where(jnp.hypot(*z) == 0, 1, jnp.hypot(*z)) for part in z)),
    "sin": lambda z: Pair(jnp.sin(z.re) * jnp.cosh(z.im), jnp.cos(z.re) * jnp.sinh(z.im)),
    "cos": lambda z: Pair(jnp.cos(z.re) * jnp.cosh(z.im), -jnp.sin(z.re) * jnp.sinh(z.im)),
    "tanh": _tanh,
    "fft": _fft,
    "convert_element_type": _convert,
}


def on_pairs(primitive: Any, params: dict[str, Any], outputs: list[Any]) -> Callable[..., Any]:
    """The primitive as a function that takes and gives a `Pair` for each complex array."""
    name = primitive.name
    if name in _FUNCTIONS:
        ignored = ("weak_type", "sharding", "accuracy")
        return functools.partial(_FUNCTIONS[name], **{key: params[key] for key in params if key not in ignored})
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
        a, b = (_convert(x, new_dtype=outputs[0].dtype) for x in (a, b))
        return _times(a, b, functools.partial(on_parts, np.real))

    return bilinear if name in _BILINEAR else linear


def _real(dtype: Any) -> Any:
    return jnp.finfo(dtype).dtype

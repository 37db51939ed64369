"""The linear recurrent unit."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from funcrnn.cell import Params, PyTree
from funcrnn.cells.linear import LinearRecurrent
from funcrnn.cells.recurrent import Parameter, dropped
from funcrnn.layers.base import settings
from funcrnn.layers.checks import is_number
from funcrnn.layers.initializers import Initializer, standard_normal, zeros
from funcrnn.layers.products import along_rows, dot, join, plus_bias, split, widened


class Complex(NamedTuple):
    """Complex numbers as two real arrays, which native code can carry."""

    re: Any
    im: Any


jax.export.register_namedtuple_serialization(Complex, serialized_name="funcrnn.Complex")


def half_lecun(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.nn.initializers.variance_scaling(0.5, "fan_in", "normal")(key, shape, dtype)


@settings
class LRU(LinearRecurrent):
    """The linear recurrent unit (Orvieto et al., 2023, arXiv:2303.06349): a diagonal, complex, linear recurrence.

        λ  = exp(−exp(ν) + i exp(θ))
        h' = λ ⊙ h + exp(γ) ⊙ xB
        y  = Re(h'C) + d ⊙ x

    x and the output y are (B, D). The state is the named tuple (re, im), each (B, N). The parameters are `nu`, `theta`
    and `gamma` (N), `w` = [Re B, Im B] (D, 2N), `w_out` = [Re C; −Im C] (2N, D) and `d` (D).

    Args:
        size: N.
        r_min, r_max, max_phase: λ starts uniform on this part of a ring, and exp(γ) at √(1 − |λ|²).
        parallel: As for `fr.min_gru`.

    >>> import funcrnn as fr, jax, jax.numpy as jnp
    >>> cell, x = fr.lru(8, r_min=0.9, r_max=0.999), jnp.ones((2, 3))
    >>> y, state = cell.step(cell.init(jax.random.key(0), x), x)
    >>> y.shape, state.re.shape
    ((2, 3), (2, 8))
    """

    _: dataclasses.KW_ONLY
    r_min: float = 0.0
    r_max: float = 1.0
    max_phase: float = 2 * math.pi
    bias: bool = False
    w_init: Initializer = half_lecun

    gates = 2
    reads_input_itself = True
    state_type = Complex
    outputs_state = False

    def coefficients(self, params: Params, x: Array) -> tuple[Complex, Complex]:
        re, im = split(plus_bias(dot(x, params["w"]), params), 2)
        nu, theta, gamma = (jnp.exp(params[name].astype(re.dtype)) for name in ("nu", "theta", "gamma"))
        a = Complex(along_rows(jnp.exp(-nu) * jnp.cos(theta), re), along_rows(jnp.exp(-nu) * jnp.sin(theta), re))
        gain = dropped(params, along_rows(gamma, re))
        return a, Complex(gain * re, gain * im)

    def times(self, a: Complex, h: Complex) -> Complex:
        return Complex(a.re * h.re - a.im * h.im, a.re * h.im + a.im * h.re)

    def readout(self, params: Params, x: Array, h: Complex) -> Array:
        x = jnp.asarray(x).astype(h.re.dtype)
        return dot(join([h.re, h.im]), params["w_out"]) + along_rows(params["d"], x) * x

    def one(self) -> Complex:
        return Complex(1, 0)

    def layout(self, width: int) -> dict[str, Parameter]:
        return super().layout(width) | {
            "nu": Parameter(self._draw_nu, (self.size,)),
            "theta": Parameter(self._draw_theta, (self.size,)),
            "gamma": Parameter(zeros, (self.size,)),
            "w_out": Parameter(jax.nn.initializers.variance_scaling(2.0, "fan_in", "normal"), (2 * self.size, width)),
            "d": Parameter(standard_normal, (width,)),
        }

    def init(self, key: Array, xs: PyTree) -> Params:
        params = super().init(key, xs)
        gamma = 0.5 * jnp.log(-jnp.expm1(-2 * jnp.exp(widened(params["nu"]))))
        return params | {"gamma": gamma.astype(params["nu"].dtype)}

    def _draw_nu(self, key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        squared_radius = jax.random.uniform(key, shape, dtype, self.r_min**2, self.r_max**2)
        return jnp.log(-0.5 * jnp.log(jnp.clip(squared_radius, 1e-7, 1 - 1e-7)))

    def _draw_theta(self, key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        return jnp.log(self.max_phase * (1 - jax.random.uniform(key, shape, dtype)))

    def __post_init__(self) -> None:
        super().__post_init__()
        ring = (self.r_min, self.r_max, self.max_phase)
        if not (all(map(is_number, ring)) and 0 <= self.r_min <= self.r_max <= 1 and self.max_phase > 0):
            raise ValueError(f"lru needs 0 ≤ r_min ≤ r_max ≤ 1 and max_phase > 0; received {ring}.")

"""Elementary and special functions of vectors: within a few units in the last place, with NaN and infinity as in JAX.

Each is written once, for float32 and float64, and becomes a C function in the files that use it.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from funcrnn.engine.program import tensors as ir
from funcrnn.engine.targets.c.arithmetic import Arithmetic
from funcrnn.engine.targets.c.code import Value
from funcrnn.engine.targets.c.vectors import integer_like

# The high part of log 2 is short enough for its product with any exponent to be exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def _operator(operation: str, swapped: bool = False) -> Callable[[Real, Any], Real]:
    return lambda a, b: a.like(b).apply(operation, a) if swapped else a.apply(operation, b)


@dataclasses.dataclass(frozen=True, eq=False)
class Real:
    """A value with Python's operators. Comparisons give one that holds booleans."""

    ops: Arithmetic
    value: Value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__, __and__, __or__ = _operator("lt"), _operator("lt", True), _operator("and"), _operator("or")

    def __neg__(self) -> Real:
        return self.apply("neg")

    def __abs__(self) -> Real:
        return self.apply("abs")

    def like(self, other: Any) -> Real:
        return other if isinstance(other, Real) else Real(self.ops, self.ops.like(self.value, other))

    def apply(self, operation: str, *others: Any, dtype: np.dtype | None = None) -> Real:
        dtype = ir.BOOL if operation in ir.COMPARISONS else dtype or self.value.dtype
        return Real(self.ops, self.ops.apply(operation, dtype, self.value, *(self.like(o).value for o in others)))

    def using(self, method: Callable[..., Value], *others: Any) -> Real:
        return Real(self.ops, method(self.value, *(self.like(other).value for other in others)))

    def fma(self, factor: Any, addend: Any) -> Real:
        return self.apply("fma", factor, addend)

    def signed_as(self, other: Real) -> Real:
        return self.using(self.ops.with_sign, other)

    def at_most(self, bound: float) -> Real:
        return self.apply("min", bound)

    def at_least(self, bound: float) -> Real:
        return self.apply("max", bound)

    @property
    def info(self) -> np.finfo:
        return np.finfo(self.value.dtype)

    @property
    def single(self) -> bool:
        return self.value.dtype == ir.FLOAT32

    @property
    def bits(self) -> Real:
        return self.apply("bitcast", dtype=integer_like(self.value.dtype, "u"))

    @property
    def real(self) -> Real:
        return self.apply("bitcast", dtype=np.dtype(f"f{self.value.dtype.itemsize}"))


def where(condition: Real, if_true: Any, if_false: Any) -> Real:
    model = if_true if isinstance(if_true, Real) else if_false
    return condition.apply("select", model.like(if_false), model.like(if_true), dtype=model.value.dtype)


def _polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """From the constant up, as two chains that run side by side."""

    def horner(x: Real, coefficients: Sequence[float]) -> Real:
        return (
            x.like(coefficients[0]) if len(coefficients) == 1 else horner(x, coefficients[1:]).fma(x, coefficients[0])
        )

    if len(coefficients) < 4:
        return horner(x, coefficients)
    return horner(x * x, coefficients[1::2]).fma(x, horner(x * x, coefficients[::2]))


def _fitted(x: Real, function: Callable[[float], float], low: float, high: float, degree: int) -> Real:
    """The Chebyshev series of a smooth function. A long one needs Clenshaw's recurrence to keep its digits."""
    # NumPy's own fit loses two digits of a float64.
    count = degree + 1
    cosines = np.cos(np.outer(range(count), range(1, 2 * count, 2)) % (4 * count) * (math.pi / (2 * count)))
    values = np.array([function((low + high + (high - low) * t) / 2) for t in cosines[1].tolist()])
    series = [values.mean(), *(2 / count * math.fsum(row * (values - values.mean())) for row in cosines[1:])]
    t = x.fma(2 / (high - low), (low + high) / (low - high))
    if x.single:
        return _polynomial(t, np.polynomial.chebyshev.cheb2poly(series).tolist())
    twice, last, before = t + t, x.like(series[-1]), x.like(0)
    for coefficient in series[-2:0:-1]:
        last, before = twice.fma(last, float(coefficient) - before), last
    return t.fma(last, float(series[0]) - before)


def _nearest(x: Real, factor: float, bias: int = 0) -> tuple[Real, Real]:
    """The whole number nearest to the product, and a number that has it, plus `bias`, in its lowest bits."""
    rounder = 1.5 * 2.0**x.info.nmant + bias
    shifted = x.fma(factor, rounder)
    return shifted - rounder, shifted


def _reduced(x: Real) -> tuple[Real, Real]:
    """n and expm1(r), where x = n log 2 + r."""
    n, _ = _nearest(x, 1 / math.log(2))
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    minimax = (0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825099)
    return n, (r * r).fma(_polynomial(r, minimax if x.single else [1 / math.factorial(k) for k in range(2, 14)]), r)


def _overflow(x: Real) -> float:
    return math.log(x.info.max) + 1


def exp(x: Real, halved: bool = False) -> Real:
    """`halved` gives half of it, which overflows later."""
    n, excess = _reduced(x.at_least(-_overflow(x)).at_most(_overflow(x)))
    return (excess + 1).using(x.ops.scaled, n - 1 if halved else n)


def exp2(x: Real) -> Real:
    x = x.at_least(-x.info.maxexp - 1).at_most(x.info.maxexp + 1)
    whole, _ = _nearest(x, 1)
    n, excess = _reduced((x - whole) * math.log(2))
    return (excess + 1).using(x.ops.scaled, whole + n)


def expm1(x: Real) -> Real:
    """Below -50 it is -1 in any precision, and below 1e-20 in size it is x, with the sign of its zero."""
    n, excess = _reduced(x.at_least(-50).at_most(_overflow(x) - 0.8))
    half = x.like(0.5).using(x.ops.scaled, n)
    return where(abs(x) < 1e-20, x, half.fma(excess, half - 0.5) * 2)


def logistic(x: Real) -> Real:
    """In float32, exp r is Pade's ratio `up / down`, so one division serves both, and a gate waits less."""
    if not x.single:
        return 1 / (1 + exp(-x))
    # So n is from -29 to 128, and 2 to the n is made by a shift into the exponent. At 128 that gives infinity.
    x = x.at_least(-math.log(x.info.max)).at_most(20)
    n, exponent = _nearest(x, -1 / math.log(2), bias=x.info.maxexp - 1)
    power = exponent.bits.apply("shift_left", x.info.nmant).real
    r, scale = n.fma(_LN2_HIGH, x), n.fma(-_LN2_LOW, 1) * power
    even, odd = (r * r).fma(1 / 10, 1), (r * r).fma(1 / 120, 1 / 2)
    up, down = r.fma(odd, even), (-r).fma(odd, even)
    return up / scale.fma(down, up)


def tanh(x: Real) -> Real:
    if x.single:  # A minimax ratio up to 9.1. Past that it rises above 1, where it is cut off.
        size, square = abs(x).at_most(14), (x * x).at_most(14 * 14)
        fourth = square * square
        above = fourth.fma(1.32430494e-08, square.fma(2.05342263e-05, 0.00349129843))
        above = above.fma(fourth * size, (square * size).fma(0.133775065, size))
        below = fourth.fma(7.73254079e-07, square.fma(0.000327843418, 0.0258609446))
        below = below.fma(fourth, square.fma(0.467108267, 1))
        return (above / above.using(x.ops.larger, below)).signed_as(x)
    size = abs(x).at_most(20)
    n, excess = _reduced(size + size)
    scale = x.like(1).using(x.ops.scaled, n)
    grown = scale.fma(excess, scale - 1)
    return (grown / (grown + 2)).signed_as(x)


def sinh(x: Real) -> Real:
    """From 20 on, exp(-x) is lost in rounding."""
    grown = expm1(abs(x))
    return where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), exp(abs(x), halved=True)).signed_as(x)


def cosh(x: Real) -> Real:
    half = exp(abs(x), halved=True)
    return half + 0.25 / half


def _exponent(x: Real) -> tuple[Real, Real]:
    """The n for which x / 2^n is within a factor of sqrt 2 of 1; and what multiplying by 2^n adds to a float's bits."""
    dtype, fraction = x.value.dtype, x.info.nmant
    one, root_half = (int(dtype.type(number).view(integer_like(dtype, "u"))) for number in (1, 0.5**0.5))
    biased = (x.bits + (one - root_half)).apply("shift_right_logical", fraction)
    whole_from = 2.0**fraction  # From here on the lowest bits of a float count in ones.
    n = (biased | x.like(whole_from).bits).real - (whole_from + x.info.maxexp - 1)
    return n, biased.apply("shift_left", fraction) - one


def _log_of_parts(n: Real, f: Real, binary: bool = False) -> Real:
    """With s = f / (2 + f), log 2^n (1 + f) = n log 2 + 2 atanh s."""
    s = f / (f + 2)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if f.single else 10)])
    rest = s.fma((s * s).fma(series, -f), f if binary else n.fma(_LN2_LOW, f))
    return rest.fma(1 / math.log(2), n) if binary else n.fma(_LN2_HIGH, rest)


def log(x: Real, binary: bool = False) -> Real:
    n, scaling = _exponent(x)
    result = _log_of_parts(n, (x.bits - scaling).real - 1, binary)
    corner = where(x.apply("eq", 0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, corner)


def log2(x: Real) -> Real:
    return log(x, binary=True)


def log1p(x: Real) -> Real:
    """(1 + x) / 2^n - 1 is worked out as x / 2^n + (1 / 2^n - 1), which keeps every digit of a small x."""
    n, scaling = _exponent(x + 1)
    rest = (x.like(4).bits - scaling).real.fma(0.25, -1)  # 1 / 2^n itself may be too small to hold
    result = _log_of_parts(n, (x.bits - scaling).real + rest)
    corner = where(x.apply("eq", -1), -math.inf, where(x < -1, math.nan, x))
    return where((x > -1) & (x < math.inf) & (abs(x) > 1e-20), result, corner)


def asinh(x: Real) -> Real:
    """From 1e9 on it is log 2x to the last bit, and the square could overflow."""
    size, huge = abs(x), abs(x) > 1e9
    grown = size + size * size / (1 + size.fma(size, 1).apply("sqrt"))
    return (log1p(where(huge, size - 1, grown)) + where(huge, x.like(math.log(2)), 0)).signed_as(x)


def acosh(x: Real) -> Real:
    over, huge = x - 1, x > 1e9
    result = log1p(where(huge, over, over + (over * (x + 1)).apply("sqrt"))) + where(huge, x.like(math.log(2)), 0)
    return where(x < 1, math.nan, result)


def atanh(x: Real) -> Real:
    return where(abs(x) > 1, math.nan, (0.5 * log1p(2 * abs(x) / (1 - abs(x)))).signed_as(x))


def pow(x: Real, y: Real) -> Real:
    """Loses about log2 |y log x| bits, so float32 is computed in float64."""
    whole = y.apply("round").apply("eq", y)
    odd = whole & (y * 0.5).apply("round").apply("ne", y * 0.5)
    size = where(abs(x).apply("eq", 1), 1, exp(y * log(abs(x))))
    undefined = (x < 0) & (x > -math.inf) & whole.apply("not")
    return where(y.apply("eq", 0), 1, where(undefined, math.nan, where(odd, size.signed_as(x), size)))


def largest_angle(dtype: np.dtype) -> float:
    """Beyond this the products in `_quadrant` are no longer exact, so `sin` and its kin are left to the library."""
    return 6e3 if dtype == ir.FLOAT32 else 1e6


def _quadrant(x: Real) -> tuple[Real, Real, Real]:
    """The sine and the cosine of r, and the bits of n, where x = r + n pi / 2."""
    n, shifted = _nearest(x, 2 / math.pi)
    r, rest, digits = x, _HALF_PI, 12 if x.single else 32
    for last in (False, False, False, True)[not x.single :]:
        unit = Fraction(2) ** (math.frexp(rest)[1] - digits)
        part = rest if last else rest // unit * unit
        r, rest = n.fma(-float(part), r), rest - part
    terms = range(1, 5 if x.single else 9)
    sine = (r * r * r).fma(_polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]), r)
    cosine = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in (0, *terms, terms.stop)])
    return where(x.apply("eq", 0), x, sine), cosine, shifted.bits


def sin(x: Real, quarter_turns: int = 0) -> Real:
    sine, cosine, n = _quadrant(x)
    n += quarter_turns
    flip = (n & 2).apply("shift_left", x.info.bits - 2)
    return where((n & 1).apply("eq", 0), sine, cosine).bits.apply("xor", flip).real


def cos(x: Real) -> Real:
    return sin(x, 1)


def tan(x: Real) -> Real:
    sine, cosine, n = _quadrant(x)
    even = (n & 1).apply("eq", 0)
    return where(even, sine, -cosine) / where(even, cosine, sine)


def atan2(y: Real, x: Real) -> Real:
    """Symmetries bring the slope under tan(pi / 8), where Taylor's series is short."""
    steep = abs(x) < abs(y)
    t = where(
        abs(x).apply("eq", abs(y)),
        where(x.apply("eq", 0), 0, x.like(1)),
        where(steep, abs(x), abs(y)) / where(steep, abs(y), abs(x)),
    )
    far = t > math.tan(math.pi / 8)
    t = where(far, (t - 1) / (t + 1), t)
    series = _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(1, 9 if x.single else 21)])
    angle = (t * t * t).fma(series, t) + where(far, x.like(math.pi / 4), 0)
    angle = where(steep, math.pi / 2 - angle, angle)
    return abs(where(x.like(1).signed_as(x) < 0, math.pi - angle, angle)).signed_as(y)


def atan(x: Real) -> Real:
    return atan2(x, x.like(1))


def asin(x: Real) -> Real:
    return atan2(x, ((1 - x) * (1 + x)).apply("sqrt"))


def acos(x: Real) -> Real:
    return atan2(((1 - x) * (1 + x)).apply("sqrt"), x)


def _scaled_erfc(t: float) -> float:
    """exp(a^2) (1 + 2a) erfc(a), where t = (a - 2) / (a + 2)."""
    a = 2 * (1 + t) / (1 - t)
    return math.erfc(a) * math.exp(a * a) * (1 + float(Fraction(a) ** 2 - Fraction(a * a))) * (1 + 2 * a)


def erfc(x: Real) -> Real:
    """A smooth factor times exp(-x^2). Past `most` the result is under the least normal number."""
    most, dropped = (10, 12) if x.single else (26.6, 27)
    a = abs(x).at_most(most)
    high = a.bits.apply("shift_right_logical", dropped).apply("shift_left", dropped).real  # its square is exact
    scaled = _fitted((a - 2) / (a + 2), _scaled_erfc, -1, (most - 2) / (most + 2), 10 if x.single else 26) / a.fma(2, 1)
    tail = exp(-high * high) * scaled.fma(expm1((high - a) * (high + a)), scaled)
    return where(x < 0, 2 - tail, tail)


def erf(x: Real) -> Real:
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(10 if x.single else 18)
    ]
    return where(abs(x) < 1, x * _polynomial(x * x, terms), (1 - erfc(abs(x))).signed_as(x))


def _erf_inv_over_x(w: float) -> float:
    """As a function of w = -log(1 - x^2), in which it is nearly straight (Giles, 2010)."""
    x = math.sqrt(-math.expm1(-w))
    y = -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2)
    return (y - (math.erf(y) - x) * math.sqrt(math.pi) / 2 * math.exp(y * y) if x < 0.5 else y) / x


def erf_inv(x: Real) -> Real:
    w = -log((1 - x) * (1 + x))
    middle = _fitted(w, _erf_inv_over_x, 0, 5, 9 if x.single else 22)
    tail = _fitted(
        w.apply("sqrt"),
        lambda root: _erf_inv_over_x(root * root),
        2.2,
        4.1 if x.single else 6.1,
        10 if x.single else 42,
    )
    return x * where(abs(x).apply("eq", 1), math.inf, where(w < 5, middle, tail))


def _for_stirling(x: Real) -> tuple[Real, Real, list[Real], Real]:
    """Whether x is reflected; an argument of 10 or more; the factors on the way to it; and pi x, less whole turns."""
    reflected = x < 0
    z = where(reflected, 1 - x, x)
    factors = [where(z < 10, z + k, 1) for k in range(10)]
    return reflected, where(z < 10, z + 10, z), factors, math.pi * (x - x.apply("round"))


def lgamma(x: Real) -> Real:
    reflected, z, factors, angle = _for_stirling(x)
    series = _polynomial(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    stirling = (z - 0.5).fma(log(z) - 1, series + (math.log(2 * math.pi) - 1) / 2)
    unreflected = stirling - log(math.prod(factors[1:], start=factors[0]))
    result = where(reflected, log(math.pi / abs(sin(angle))) - unreflected, unreflected)
    pole = abs(x).apply("eq", math.inf) | (reflected & angle.apply("eq", 0))
    return where(pole, math.inf, where(x.apply("eq", 1) | x.apply("eq", 2), 0, result))


def digamma(x: Real) -> Real:
    reflected, z, factors, angle = _for_stirling(x)
    series = _polynomial(1 / (z * z), [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]) / (z * z)
    product, slope = factors[0], x.like(1)
    for factor in factors[1:]:
        product, slope = product * factor, slope.fma(factor, product)
    result = log(z) - 0.5 / z - series - where(where(reflected, 1 - x, x) < 10, slope / product, 0)
    pole = angle.apply("eq", 0) & x.apply("le", 0)
    return where(pole, math.nan, where(reflected, result - math.pi / tan(angle), result))


def round_bfloat16(x: Real) -> Real:
    lowest_kept = x.bits.apply("shift_right_logical", 16) & 1
    return where(x.apply("eq", x), ((x.bits + 0x7FFF + lowest_kept) & 0xFFFF0000).real, x)


def round_float16(x: Real) -> Real:
    """Adding a large enough power of two drops the bits that float16 lacks."""
    power = (x.bits & 0x7F800000).real.at_least(2.0**-14).at_most(2.0**15) * 2.0**13
    rounded = (abs(x) + power) - power
    return where(rounded > 65504, math.inf, rounded).signed_as(x)

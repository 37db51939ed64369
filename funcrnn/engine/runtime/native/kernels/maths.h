// Elementary functions of bundles: within a few ulp everywhere, with NaN and infinity as in JAX.
// Like XLA, the interpreter runs with subnormal numbers flushed to zero.
#pragma once

#include "bundle.h"

namespace funcrnn {
namespace {

#define FUNCRNN_MATHS \
  template <class V>  \
  FUNCRNN_INLINE V

constexpr double kInfinity = __builtin_inf(), kLog2E = 1.4426950408889634;
// The high part of log 2 is short enough for its product with any exponent to be exact.
constexpr double kLn2High = 0.693145751953125, kLn2Low = 1.4286068203094173e-06;

// Adding this rounds to a whole number n, and leaves the exponent field of 2^n in the lowest bits.
template <class V>
constexpr double kRounder = 1.5 * double(int64_t{1} << V::kFractionBits) + V::kExponentBias;

FUNCRNN_MATHS abs(const V& x) { return without(x, V(-0.0)); }
FUNCRNN_MATHS with_sign(const V& magnitude, const V& of) { return magnitude | (of & V(-0.0)); }
FUNCRNN_MATHS sign(const V& x) { return if_less(V(0), abs(x), with_sign(V(1), x), x); }
FUNCRNN_MATHS maximum(const V& a, const V& b) { return if_equal(b, b, no_less(a, b), b); }
FUNCRNN_MATHS minimum(const V& a, const V& b) { return if_equal(b, b, no_more(a, b), b); }

FUNCRNN_MATHS floor(const V& x) {
  V whole_from = double(int64_t{1} << V::kFractionBits);
  V nearest = if_less(abs(x), whole_from, with_sign((abs(x) + whole_from) - whole_from, x), x);
  return if_less(x, nearest, nearest - 1, nearest);
}

template <class V, class... Rest>
FUNCRNN_INLINE V polynomial(const V& x, double constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return V(constant);
  } else {
    return fma(polynomial(x, rest...), x, V(constant));
  }
}

// x = n log 2 + r, with |r| at most about log(2) / 2.
template <class V>
struct Reduced {
  V rounded, n, r;

  FUNCRNN_INLINE explicit Reduced(const V& x)
      : rounded(fma(x, kLog2E, kRounder<V>)), n(rounded - kRounder<V>), r(fma(n, -kLn2Low, fma(n, -kLn2High, x))) {}

  FUNCRNN_INLINE V two_to_n() const { return rounded << V::kFractionBits; }
  FUNCRNN_INLINE V expm1_r() const { return fma(r * r, curvature(), r); }
  FUNCRNN_INLINE V exp_r() const { return fma(fma(curvature(), r, 1), r, 1); }

  // (exp(r) - 1 - r) / r^2: a minimax fit for float32, and Taylor's series for float64.
  FUNCRNN_INLINE V curvature() const {
    if constexpr (V::kSingle)
      return polynomial(r, 0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825099);
    return polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800,
                      1. / 39916800, 1. / 479001600, 1. / 6227020800);
  }
};

// Just past the argument at which exp overflows.
template <class V>
constexpr double kOverflow = V::kSingle ? 88.9 : 709.9;

FUNCRNN_MATHS exp(const V& x) {
  Reduced<V> parts(no_more(no_less(x, -kOverflow<V>), kOverflow<V>));
  V half = fma(parts.n, 0.5, kRounder<V>);  // 2^n itself may be out of range, so it is applied in two halves.
  V rest = (parts.n - (half - kRounder<V>)) + kRounder<V>;
  return parts.exp_r() * (half << V::kFractionBits) * (rest << V::kFractionBits);
}

FUNCRNN_MATHS expm1(const V& x) {
  Reduced<V> parts(no_more(no_less(x, -50), kOverflow<V>));
  V half_scale = (parts.rounded - 1) << V::kFractionBits;
  return if_less(abs(x), V(1e-20), x, fma(half_scale, parts.expm1_r(), half_scale - 0.5) * 2);
}

FUNCRNN_MATHS logistic(const V& x) {
  Reduced<V> parts(no_more(no_less(-x, -50), kOverflow<V>));
  return 1 / fma(parts.two_to_n(), parts.exp_r(), 1);
}

FUNCRNN_MATHS tanh(const V& x) {
  V magnitude = no_more(abs(x), 20);
  Reduced<V> parts(magnitude + magnitude);
  V grown = fma(parts.two_to_n(), parts.expm1_r(), parts.two_to_n() - 1);
  return with_sign(grown / (grown + 2), x);
}

// With x = 2^n (1 + f) and s = f / (2 + f), log x = n log 2 + 2 atanh s.
FUNCRNN_MATHS log(const V& x) {
  V whole_from = double(int64_t{1} << V::kFractionBits);
  V exponent = ((x >> V::kFractionBits) | whole_from) - (whole_from + V::kExponentBias);
  V mantissa = without(x, V(-kInfinity)) | V(1), root_two = 1.4142135623730951;
  V n = if_less(root_two, mantissa, exponent + 1, exponent);
  V f = if_less(root_two, mantissa, mantissa * 0.5, mantissa) - 1;
  V s = f / (f + 2), z = s * s;
  V series = V::kSingle
                 ? polynomial(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9)
                 : polynomial(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21);
  V result = fma(n, kLn2High, fma(n, kLn2Low, fma(s, fma(z, series, -f), f)));
  V not_positive = if_equal(x, V(0), V(-kInfinity), V(__builtin_nan("")));
  return if_less(V(0), x, if_less(x, V(kInfinity), result, x), not_positive);
}

FUNCRNN_MATHS log1p(const V& x) {
  V sum = x + 1, logarithm = log(sum);
  V corrected = logarithm + (x - (sum - 1)) / sum;
  return if_less(abs(logarithm), V(kInfinity), corrected, logarithm);
}

// In float32, exp(x^2) (1 + 2x) erfc(x) is a minimax polynomial of (x - 2) / (x + 2).
FUNCRNN_MATHS erfc(const V& x) {
  if constexpr (!V::kSingle) return each_lane(x, x, [](double a, double) { return __builtin_erfc(a); });
  V a = no_more(abs(x), 10), high = a >> 12 << 12;  // The square of `high` is exact.
  V scaled = polynomial((a - 2) / (a + 2), 1.27697839, -0.0927639767, -0.16603139, 0.164055267, -0.0542047077,
                        -0.00805959974, 0.00863325775, 0.00131371808, -0.00123186086, -0.00040170418) /
             fma(a, 2, 1);
  V tail = exp(-high * high) * fma(scaled, Reduced<V>((high - a) * (high + a)).expm1_r(), scaled);
  return if_less(x, V(0), 2 - tail, tail);
}

FUNCRNN_MATHS erf(const V& x) {
  if constexpr (!V::kSingle) return each_lane(x, x, [](double a, double) { return __builtin_erf(a); });
  V excess = polynomial(x * x, 0.12837917, -0.376126258, 0.112835851, -0.0268538107, 0.00518832505, -0.000801016779,
                        7.85376712e-05);
  return if_less(abs(x), V(1), fma(x, excess, x), with_sign(1 - erfc(abs(x)), x));
}

// The three roundings are to the nearest number of the narrower type, ties to even.
FUNCRNN_MATHS round_float32(const V& x) {
  if constexpr (V::kSingle) return x;
  return each_lane(x, x, [](double a, double) {
    volatile float rounded = a;  // Without `volatile`, GCC 12 vectorises the two conversions and then drops both.
    return float(rounded);
  });
}

FUNCRNN_MATHS round_bfloat16(const V& x) {
  constexpr int kDropped = V::kFractionBits - 7;
  V last_kept = V(-0.0) >> (8 * sizeof(typename V::Scalar) - 1 - kDropped), lowest = last_kept >> kDropped;
  V just_under_half = subtract_bits(last_kept >> 1, lowest);
  V rounded = add_bits(add_bits(x, just_under_half), (x & last_kept) >> kDropped) >> kDropped << kDropped;
  return if_equal(x, x, round_float32(rounded), x);
}

// Adding a large enough power of two drops the bits that float16 lacks.
FUNCRNN_MATHS round_float16(const V& x) {
  V power = no_more(no_less(x & V(kInfinity), 0x1p-14), 0x1p15) * double(int64_t{1} << (V::kFractionBits - 10));
  V rounded = (abs(x) + power) - power;
  return with_sign(if_less(V(65504), rounded, V(kInfinity), rounded), x);
}

#undef FUNCRNN_MATHS

}  // namespace
}  // namespace funcrnn

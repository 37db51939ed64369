// The row program's operations on `real`, and the types in which arrays are stored.
#pragma once

struct bfloat16 {
  unsigned short bits;
  DEVICE static bfloat16 of(real x) { return {to_bfloat16(x)}; }
  DEVICE real value() const { return as_float(unsigned(bits) << 16); }
};

struct float16 {
  unsigned short bits;
  DEVICE static float16 of(real x) { return {to_float16(x)}; }
  DEVICE real value() const { return from_float16(bits); }
};

struct tf32 {
  unsigned bits;
  DEVICE static tf32 of(real x) { return {to_tf32(x)}; }
};

template <class T>
struct Native {
  T number;
  DEVICE static Native of(real x) { return {T(x)}; }
  DEVICE real value() const { return number; }
};

using boolean = Native<bool>;
using float32 = Native<float>;
using float64 = Native<double>;

// Each goes to the limit of its type, keeps NaN, and is exact in relative terms where its value is tiny.
DEVICE float op_logistic(float a) { return quick_reciprocal(1 + quick_exp2(-1.4426950408889634f * a)); }
DEVICE double op_logistic(double a) { return 1 / (1 + exp(-a)); }

DEVICE real op_neg(real a) { return -a; }
DEVICE real op_abs(real a) { return fabs(a); }
DEVICE real op_sign(real a) { return a > 0 ? 1 : a < 0 ? -1 : a; }
DEVICE real op_floor(real a) { return floor(a); }
DEVICE real op_ceil(real a) { return ceil(a); }
DEVICE real op_sqrt(real a) { return sqrt(a); }
DEVICE real op_rsqrt(real a) { return rsqrt(a); }
DEVICE real op_exp(real a) { return exp(a); }
DEVICE real op_expm1(real a) { return expm1(a); }
DEVICE real op_log(real a) { return log(a); }
DEVICE real op_log1p(real a) { return log1p(a); }
DEVICE real op_tanh(real a) { return tanh(a); }
DEVICE real op_erf(real a) { return erf(a); }
DEVICE real op_erfc(real a) { return erfc(a); }
DEVICE real op_sin(real a) { return sin(a); }
DEVICE real op_cos(real a) { return cos(a); }
DEVICE real op_not(real a) { return a == 0; }
DEVICE real op_round_bfloat16(real a) { return bfloat16::of(a).value(); }
DEVICE real op_round_float16(real a) { return float16::of(a).value(); }
DEVICE real op_round_float32(real a) { return float(a); }

DEVICE real op_add(real a, real b) { return a + b; }
DEVICE real op_sub(real a, real b) { return a - b; }
DEVICE real op_mul(real a, real b) { return a * b; }
DEVICE float op_div(float a, float b) { return quick_divide(a, b); }
DEVICE double op_div(double a, double b) { return a / b; }
DEVICE real op_max(real a, real b) { return a > b || a != a ? a : b; }
DEVICE real op_min(real a, real b) { return a < b || a != a ? a : b; }
DEVICE real op_pow(real a, real b) { return pow(a, b); }
DEVICE real op_eq(real a, real b) { return a == b; }
DEVICE real op_ne(real a, real b) { return a != b; }
DEVICE real op_lt(real a, real b) { return a < b; }
DEVICE real op_le(real a, real b) { return a <= b; }
DEVICE real op_and(real a, real b) { return a != 0 && b != 0; }
DEVICE real op_or(real a, real b) { return a != 0 || b != 0; }

DEVICE real op_select(real which, real if_zero, real otherwise) { return which == 0 ? if_zero : otherwise; }

DEVICE real infinity() { return as_float(0x7f800000); }
DEVICE real not_a_number() { return as_float(0x7fc00000); }
DEVICE int smaller(int a, int b) { return a < b ? a : b; }

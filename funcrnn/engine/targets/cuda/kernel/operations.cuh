// The tensor program's operations, with the meaning that JAX gives them in every corner.
//
// Each template is for integers, unless it serves floats as well; floats have overloads.
#pragma once

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

template <class T>
struct Type {
  static constexpr bool IS_FLOAT = T(0.5) != T(0) && sizeof(T) > 1, IS_SIGNED = T(-1) < T(0);
  static constexpr int BITS = 8 * sizeof(T);
  static constexpr uint64 MASK = ~0ull >> (64 - BITS);
};

template <class To, class From>
DEVICE To op_bitcast(From a) {
  To result;
  memcpy(&result, &a, sizeof result);
  return result;
}

// A float that is out of an integer's range goes to its nearer end, and NaN to zero.
template <class To, class From>
DEVICE To op_convert(From a) {
  if constexpr (Type<From>::IS_FLOAT && To(0.5) == To(0)) {
    constexpr uint64 HIGH = Type<To>::MASK >> int(Type<To>::IS_SIGNED);
    constexpr To LOW = To(~HIGH);
    return a != a ? To(0) : a <= From(LOW) ? LOW : a >= From(HIGH) ? To(HIGH) : To(a);
  } else {
    return To(a);
  }
}

// Integers wrap around, which C++ promises only of unsigned ones.

template <class T>
DEVICE T op_add(T a, T b) {
  return T(uint64(a) + uint64(b));
}

template <class T>
DEVICE T op_sub(T a, T b) {
  return T(uint64(a) - uint64(b));
}

template <class T>
DEVICE T op_mul(T a, T b) {
  return T(uint64(a) * uint64(b));
}

template <class T>
DEVICE T op_fma(T a, T b, T c) {
  return op_add(op_mul(a, b), c);
}

template <class T>
DEVICE T op_neg(T a) {
  return op_sub(T(0), a);
}

template <class T>
DEVICE T op_div(T a, T b) {
  return b == 0 ? T(-1) : Type<T>::IS_SIGNED && b == T(-1) ? op_neg(a) : T(a / b);
}

template <class T>
DEVICE T op_rem(T a, T b) {
  return b == 0 ? a : Type<T>::IS_SIGNED && b == T(-1) ? T(0) : T(a % b);
}

template <class T>
DEVICE T op_sign(T a) {
  return a > 0 ? T(1) : a == 0 || a != a ? a : T(-1);
}

template <class T>
DEVICE T op_abs(T a) {
  return a > 0 ? a : op_neg(a);
}

// A NaN wins, and -0 is less than 0.

template <class T>
DEVICE T op_max(T a, T b) {
  if constexpr (Type<T>::IS_FLOAT)
    if (a != a || (a == b && signbit(b))) return a;
  return a > b ? a : b;
}

template <class T>
DEVICE T op_min(T a, T b) {
  if constexpr (Type<T>::IS_FLOAT)
    if (a != a || (a == b && signbit(a))) return a;
  return a < b ? a : b;
}

template <class T>
DEVICE T op_not(T a) {
  return ~a;
}

DEVICE bool op_not(bool a) { return !a; }

template <class T>
DEVICE uint64 bits_of(T a) {
  return uint64(a) & Type<T>::MASK;
}

template <class T>
DEVICE T op_shift_left(T a, T b) {
  return bits_of(b) < Type<T>::BITS ? T(bits_of(a) << b) : T(0);
}

template <class T>
DEVICE T op_shift_right_logical(T a, T b) {
  return bits_of(b) < Type<T>::BITS ? T(bits_of(a) >> b) : T(0);
}

template <class T>
DEVICE T op_shift_right_arithmetic(T a, T b) {
  constexpr int SPARE = 64 - Type<T>::BITS;
  return T(int64(bits_of(a) << SPARE) >> op_min(SPARE + op_min(bits_of(b), 63ull), 63ull));
}

template <class T>
DEVICE T op_population_count(T a) {
  return __popcll(bits_of(a));
}

template <class T>
DEVICE T op_clz(T a) {
  return __clzll(bits_of(a)) - (64 - Type<T>::BITS);
}

DEVICE float op_add(float a, float b) { return a + b; }
DEVICE float op_sub(float a, float b) { return a - b; }
DEVICE float op_div(float a, float b) { return a / b; }
DEVICE float op_neg(float a) { return -a; }
DEVICE float op_logistic(float a) { return 1 / (1 + expf(-a)); }
DEVICE double op_add(double a, double b) { return a + b; }
DEVICE double op_sub(double a, double b) { return a - b; }
DEVICE double op_div(double a, double b) { return a / b; }
DEVICE double op_neg(double a) { return -a; }
DEVICE double op_logistic(double a) { return 1 / (1 + exp(-a)); }

// The compiler never joins these to a sum, so all who read a product see the same number.
DEVICE float op_mul(float a, float b) { return __fmul_rn(a, b); }
DEVICE double op_mul(double a, double b) { return __dmul_rn(a, b); }

DEVICE float op_round_bfloat16(float a) { return as_float(unsigned(to_bfloat16(a)) << 16); }
DEVICE float op_round_float16(float a) { return from_float16(to_float16(a)); }

// Reflected to a positive argument, and moved up to 10, from where the asymptotic series converges fast.
template <class T>
DEVICE T op_digamma(T a) {
  constexpr double PI = 3.141592653589793;
  const double x = a, fraction = x - rint(x);
  if (x <= 0 && fraction == 0) return op_bitcast<float>(0x7fc00000u);
  double z = x < 0 ? 1 - x : x, result = x < 0 ? -PI / tan(PI * fraction) : 0;
  for (; z < 10; z += 1) result -= 1 / z;
  const double w = 1 / (z * z), tail = 1. / 240 - w * (1. / 132 - w * (691. / 32760 - w / 12));
  return result + log(z) - 0.5 / z - w * (1. / 12 - w * (1. / 120 - w * (1. / 252 - w * tail)));
}

// Several registers that go through a formula in step. One register alone would wait on each result in turn.
#pragma once

#include "simd.h"

namespace funcrnn {
namespace {

template <class T, int N>
struct Bundle {
  using Scalar = T;
  using Bits = typename Lanes<T>::Bits;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kFractionBits = kSingle ? 23 : 52, kExponentBias = kSingle ? 127 : 1023;

  Register<T> part[N];

  Bundle() = default;
  FUNCRNN_INLINE Bundle(double number) {
    FUNCRNN_UNROLL
    for (int i = 0; i < N; ++i) part[i] = splat(T(number));
  }

  static FUNCRNN_INLINE Bundle read(const T* source) {
    Bundle x;
    FUNCRNN_UNROLL
    for (int i = 0; i < N; ++i) x.part[i] = load(source + i * kLanes<T>);
    return x;
  }

  FUNCRNN_INLINE void write(T* target) const {
    FUNCRNN_UNROLL
    for (int i = 0; i < N; ++i) store(target + i * kLanes<T>, part[i]);
  }

// Defines a function by what it does to the i-th register of each argument.
#define FUNCRNN_EACH(signature, expression)                                 \
  friend FUNCRNN_INLINE Bundle signature {                                  \
    Bundle result;                                                          \
    FUNCRNN_UNROLL                                                          \
    for (int i = 0; i < N; ++i) result.part[i] = (Register<T>)(expression); \
    return result;                                                          \
  }
  using In = const Bundle&;

  FUNCRNN_EACH(operator-(In a), -a.part[i])
  FUNCRNN_EACH(operator+(In a, In b), a.part[i] + b.part[i])
  FUNCRNN_EACH(operator-(In a, In b), a.part[i] - b.part[i])
  FUNCRNN_EACH(operator*(In a, In b), a.part[i] * b.part[i])
  FUNCRNN_EACH(operator/(In a, In b), a.part[i] / b.part[i])
  FUNCRNN_EACH(fma(In a, In b, In c), multiply_add(a.part[i], b.part[i], c.part[i]))
  FUNCRNN_EACH(sqrt(In a), square_root(a.part[i]))
  FUNCRNN_EACH(no_less(In a, In bound), at_least(a.part[i], bound.part[i]))
  FUNCRNN_EACH(no_more(In a, In bound), at_most(a.part[i], bound.part[i]))

  FUNCRNN_EACH(if_equal(In a, In b, In yes, In no), a.part[i] == b.part[i] ? yes.part[i] : no.part[i])
  FUNCRNN_EACH(if_less(In a, In b, In yes, In no), a.part[i] < b.part[i] ? yes.part[i] : no.part[i])
  FUNCRNN_EACH(if_at_most(In a, In b, In yes, In no), a.part[i] <= b.part[i] ? yes.part[i] : no.part[i])

  // These work on the numbers' bits, as unsigned integers.
  FUNCRNN_EACH(operator&(In a, In b), (Bits)a.part[i] & (Bits)b.part[i])
  FUNCRNN_EACH(operator|(In a, In b), (Bits)a.part[i] | (Bits)b.part[i])
  FUNCRNN_EACH(without(In a, In b), (Bits)a.part[i] & ~(Bits)b.part[i])
  FUNCRNN_EACH(add_bits(In a, In b), (Bits)a.part[i] + (Bits)b.part[i])
  FUNCRNN_EACH(subtract_bits(In a, In b), (Bits)a.part[i] - (Bits)b.part[i])
  FUNCRNN_EACH(operator<<(In a, int count), (Bits)a.part[i] << count)
  FUNCRNN_EACH(operator>>(In a, int count), (Bits)a.part[i] >> count)
#undef FUNCRNN_EACH
};

// A scalar function of each lane, for operations too rare to deserve vector code.
template <class V, class F>
FUNCRNN_INLINE V each_lane(const V& a, const V& b, F function) {
  using T = typename V::Scalar;
  T first[sizeof(V) / sizeof(T)], second[sizeof(V) / sizeof(T)];
  a.write(first);
  b.write(second);
  for (unsigned i = 0; i < sizeof(V) / sizeof(T); ++i) first[i] = T(function(first[i], second[i]));
  return V::read(first);
}

}  // namespace
}  // namespace funcrnn

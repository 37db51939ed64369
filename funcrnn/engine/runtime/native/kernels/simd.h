// Vectors of FUNCRNN_VECTOR_BYTES bytes. Most of kernels/ names no instruction, and needs only this.
#pragma once

#include "../kernels.h"

#if FUNCRNN_VECTOR_BYTES == 64 && defined(__AVX512F__)
#ifndef __clang__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif
#include <immintrin.h>
#define FUNCRNN_X86(name) _mm512_##name
#define FUNCRNN_AVX512
#elif FUNCRNN_VECTOR_BYTES == 32 && defined(__AVX2__)
#include <immintrin.h>
#define FUNCRNN_X86(name) _mm256_##name
#define FUNCRNN_AVX2
#elif FUNCRNN_VECTOR_BYTES == 16 && defined(__aarch64__)
#include <arm_neon.h>
#define FUNCRNN_NEON
#endif

#ifdef FUNCRNN_SANITIZE  // Inlining and unrolling the sanitizers' checks would take the compiler minutes.
#undef FUNCRNN_INLINE
#define FUNCRNN_INLINE inline
#define FUNCRNN_UNROLL
#else
#define FUNCRNN_UNROLL _Pragma("GCC unroll 32")
#endif
#define FUNCRNN_LAMBDA __attribute__((always_inline))

namespace funcrnn {
namespace {

constexpr Size kVectorBytes = FUNCRNN_VECTOR_BYTES;

template <class T>
struct Lanes;
template <>
struct Lanes<float> {
  typedef float Real __attribute__((vector_size(kVectorBytes)));
  typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
};
template <>
struct Lanes<double> {
  typedef double Real __attribute__((vector_size(kVectorBytes)));
  typedef uint64_t Bits __attribute__((vector_size(kVectorBytes)));
};

template <class T>
using Register = typename Lanes<T>::Real;
template <class T>
constexpr Size kLanes = kVectorBytes / sizeof(T);

using Words = Lanes<float>::Bits;
typedef int32_t Integers __attribute__((vector_size(kVectorBytes)));

constexpr Size smaller(Size a, Size b) { return a < b ? a : b; }

template <class T>
FUNCRNN_INLINE Register<T> splat(T x) {
  return x - Register<T>{};
}

template <class T>
FUNCRNN_INLINE Register<T> load(const T* source) {
  typedef Register<T> Unaligned __attribute__((aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(source);
}

template <class T>
FUNCRNN_INLINE void store(T* target, Register<T> x) {
  typedef Register<T> Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(target) = x;
}

// The first `count` lanes, for 0 <= count <= kLanes, and zeros. Touches no other memory.
template <class T>
FUNCRNN_INLINE Register<T> load_first(const T* source, Size count) {
#if defined(FUNCRNN_AVX512)
  return (Register<T>)_mm512_maskz_loadu_ps(__mmask16((1u << (count * sizeof(T) / 4)) - 1), source);
#elif defined(FUNCRNN_AVX2)
  __m256i mask =
      _mm256_cmpgt_epi32(_mm256_set1_epi32(count * sizeof(T) / 4), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return (Register<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(source), mask);
#else
  Register<T> x = {};
  FUNCRNN_UNROLL
  for (Size i = 0; i < kLanes<T>; ++i) x[i] = i < count ? source[i] : 0;
  return x;
#endif
}

// For 0 <= count < kLanes.
template <class T>
FUNCRNN_INLINE void store_first(T* target, Register<T> x, Size count) {
#if defined(FUNCRNN_AVX512)
  _mm512_mask_storeu_ps(target, __mmask16((1u << (count * sizeof(T) / 4)) - 1), (__m512)x);
#else
  // AVX2 has a masked store too, but AMD's processors take dozens of cycles over it.
  T lanes[kLanes<T>];
  store(lanes, x);
  Size done = 0;
  FUNCRNN_UNROLL
  for (Size piece = kLanes<T> / 2; piece > 0; piece >>= 1) {
    if (count & piece) __builtin_memcpy(target + done, lanes + done, piece * sizeof(T));
    done += count & piece;
  }
#endif
}

// Hides from the compiler how x was made.
template <class V>
FUNCRNN_INLINE void keep_in_register([[maybe_unused]] V& x) {
#if defined(FUNCRNN_X86)
  asm("" : "+v"(x));
#elif defined(FUNCRNN_NEON)
  asm("" : "+w"(x));
#endif
}

// Stops the compiler from fusing the product that made x with a sum, as it might in one path and not in another.
template <class V>
FUNCRNN_INLINE void keep_rounded(V& x) {
  keep_in_register(x);
}

#ifdef FUNCRNN_X86
FUNCRNN_INLINE Register<float> multiply_add(Register<float> a, Register<float> b, Register<float> c) {
  return FUNCRNN_X86(fmadd_ps)(a, b, c);
}
FUNCRNN_INLINE Register<double> multiply_add(Register<double> a, Register<double> b, Register<double> c) {
  return FUNCRNN_X86(fmadd_pd)(a, b, c);
}
#else
template <class R>
FUNCRNN_INLINE R multiply_add(R a, R b, R c) {
  return a * b + c;
}
#endif

// Each lane changes places with the one kDistance away.
template <class T, int kDistance, int... kLane>
FUNCRNN_INLINE Register<T> exchanged(Register<T> x) {
  if constexpr (sizeof...(kLane) == kLanes<T>) {
    return Register<T>{x[kLane ^ kDistance]...};
  } else {
    return exchanged<T, kDistance, kLane..., sizeof...(kLane)>(x);
  }
}

template <class T, int kDistance = kLanes<T> / 2>
FUNCRNN_INLINE T sum_of_lanes(Register<T> x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return sum_of_lanes<T, kDistance / 2>(x + exchanged<T, kDistance>(x));
  }
}

template <class To, class From>
FUNCRNN_INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace
}  // namespace funcrnn

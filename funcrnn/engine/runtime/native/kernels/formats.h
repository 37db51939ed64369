// How a product reads its factors. A format gives:
// - `left` and `right`: a Vector from the address of one number of the left factor, and of a part of a panel's row.
// - `start`, `add_product` and `real`: a Vector of sums, from its beginning to its value as real numbers.
// The formats here multiply real numbers. pairs.cc and quads.cc have those of the matrix units.
#pragma once

#include "simd.h"

namespace funcrnn {
namespace {

template <class T>
constexpr Size kPanelWidth = kPanelBytes / sizeof(T);
constexpr int kPanelVectors = kPanelBytes / kVectorBytes;

// The narrow types in which a matrix may be stored.
struct Int8 {
  using Stored = int8_t;
};
struct Bfloat16 {
  using Stored = uint16_t;
};
struct Float16 {
  using Stored = uint16_t;
  static constexpr int32_t kRebias = (127 - 15) << 10, kSmallestNormal = 0x400, kInfinite = 0x7c00;
};

// Copies `bytes` bytes, and fills up the rest of kBytes with zeros.
template <Size kBytes>
FUNCRNN_INLINE void copy_padded(const void* source, Size bytes, void* target) {
  constexpr Size kPiece = smaller(kBytes, kVectorBytes);
  typedef char Piece __attribute__((vector_size(kPiece), aligned(1), may_alias));
  if (bytes == kBytes) {
    FUNCRNN_UNROLL
    for (Size i = 0; i < kBytes / kPiece; ++i) static_cast<Piece*>(target)[i] = static_cast<const Piece*>(source)[i];
    return;
  }
#ifdef FUNCRNN_AVX512
  __m512i present = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, source);
  __builtin_memcpy(target, &present, kBytes);
#else
  __builtin_memset(target, 0, kBytes);
  __builtin_memcpy(target, source, bytes);
#endif
}

// One narrow integer in each lane of 32 bits.
template <class S>
FUNCRNN_INLINE Integers load_extended(const S* source) {
  constexpr bool kHalves = sizeof(S) == 2, kSigned = S(-1) < 0;
  static_assert(!(kHalves && kSigned));
#if defined(FUNCRNN_AVX512)
  if constexpr (kHalves) return (Integers)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)source));
  __m128i bytes = _mm_loadu_si128((const __m128i*)source);
  return (Integers)(kSigned ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(FUNCRNN_AVX2)
  if constexpr (kHalves) return (Integers)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)source));
  __m128i bytes = _mm_loadl_epi64((const __m128i*)source);
  return (Integers)(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif defined(FUNCRNN_NEON)
  if constexpr (kHalves) return (Integers)vmovl_u16(vld1_u16((const uint16_t*)source));
  uint32_t word;
  __builtin_memcpy(&word, source, sizeof(word));
  return kSigned ? (Integers)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word))))
                 : (Integers)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word))));
#else
  typedef S Narrow __attribute__((vector_size(kLanes<float> * sizeof(S)), aligned(sizeof(S))));
  return __builtin_convertvector(*reinterpret_cast<const Narrow*>(source), Integers);
#endif
}

FUNCRNN_INLINE Register<float> load_widened(Int8, const int8_t* source) {
  return __builtin_convertvector(load_extended(source), Register<float>);
}

FUNCRNN_INLINE Register<float> load_widened(Bfloat16, const uint16_t* source) {
  return (Register<float>)((Words)load_extended(source) << 16);
}

FUNCRNN_INLINE Register<float> load_widened(Float16, const uint16_t* source) {
#if defined(FUNCRNN_AVX512)
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)source));
#elif defined(FUNCRNN_AVX2) && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)source));
#elif defined(FUNCRNN_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
#else
  Words bits = (Words)load_extended(source);
  Integers magnitude = (Integers)(bits & 0x7fff);
  Integers normal = (magnitude + Float16::kRebias + ((magnitude >= Float16::kInfinite) & Float16::kRebias)) << 13;
  Integers subnormal = (Integers)(__builtin_convertvector(magnitude, Register<float>) * 0x1p-24f);
  return (Register<float>)((Words)(magnitude < Float16::kSmallestNormal ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

// The matrix has the type of the arithmetic.
template <class T>
struct Plain {
  using Real = T;
  using Stored = T;
  using Vector = Register<T>;
  static constexpr bool kHasScales = false;
  static constexpr Size kRowBytes = kPanelBytes;
  static constexpr int kAccumulators = FUNCRNN_ACCUMULATORS;

  static FUNCRNN_INLINE Vector left(const char* source) { return splat(*reinterpret_cast<const T*>(source)); }
  static FUNCRNN_INLINE Vector right(const void* source) { return load(static_cast<const T*>(source)); }
  static FUNCRNN_INLINE Vector first(const T* source, Size count) { return load_first(source, count); }
  static FUNCRNN_INLINE Vector start(const char*, const Term&) { return Vector{}; }
  static FUNCRNN_INLINE Vector add_product(Vector a, Vector b, Vector sums) { return multiply_add(a, b, sums); }
  static FUNCRNN_INLINE Vector real(Vector sums, const char*, const Term&) { return sums; }
};

// The matrix is narrower than float32, in memory and in the caches. A product with few rows waits for little else.
template <class Narrow>
struct Widened : Plain<float> {
  using Stored = typename Narrow::Stored;
  static constexpr bool kHasScales = sizeof(Stored) == 1;
  static constexpr Size kRowBytes = kPanelWidth<float> * sizeof(Stored);

  static FUNCRNN_INLINE Vector right(const void* source) {
    return load_widened(Narrow{}, static_cast<const Stored*>(source));
  }

  static FUNCRNN_INLINE Vector first(const Stored* source, Size count) {
    Stored padded[kLanes<float>];
    copy_padded<sizeof(padded)>(source, count * sizeof(Stored), padded);
    return right(padded);
  }
};

}  // namespace
}  // namespace funcrnn

// Reading and writing arrays that are stored in a narrower type than the arithmetic's.
#pragma once

#include "simd.h"

namespace funcrnn {
namespace {

template <class To, class From>
FUNCRNN_INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

// A 16-bit `encode` is given numbers that are rounded to its type already.
struct Bool {
  using Stored = uint8_t;
  static FUNCRNN_INLINE float decode(Stored x) { return x != 0; }
  static FUNCRNN_INLINE Stored encode(double x) { return x != 0; }
};

struct Int8 {
  using Stored = int8_t;
  static constexpr Type kType = Type::kInt8;
};

struct Bfloat16 {
  using Stored = uint16_t;
  static constexpr Type kType = Type::kBfloat16;
  static FUNCRNN_INLINE float decode(Stored x) { return same_bits<float>(uint32_t{x} << 16); }
  static FUNCRNN_INLINE Stored encode(float x) { return same_bits<uint32_t>(x) >> 16 | (x != x) << 6; }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr Type kType = Type::kFloat16;
  static constexpr int32_t kRebias = (127 - 15) << 10, kSmallestNormal = 0x400, kInfinite = 0x7c00, kNan = 0x7e00;

  static FUNCRNN_INLINE float decode(Stored x) {
    int32_t magnitude = x & 0x7fff;
    uint32_t normal = (magnitude + (magnitude >= kInfinite ? 2 * kRebias : kRebias)) << 13;
    uint32_t subnormal = same_bits<uint32_t>(float(magnitude) * 0x1p-24f);
    return same_bits<float>((magnitude < kSmallestNormal ? subnormal : normal) | uint32_t(x & 0x8000) << 16);
  }

  static FUNCRNN_INLINE Stored encode(float x) {
    int32_t normal = int32_t((same_bits<uint32_t>(x) & 0x7fffffff) >> 13) - kRebias;
    int32_t subnormal = same_bits<uint32_t>(__builtin_fabsf(x) + 0.5f) & 0x3ff;
    int32_t magnitude = normal < kSmallestNormal ? subnormal : normal < kInfinite ? normal : kInfinite;
    return (x != x ? kNan : magnitude) | (same_bits<uint32_t>(x) >> 16 & 0x8000);
  }
};

struct Float32 {
  using Stored = float;
  static FUNCRNN_INLINE float decode(Stored x) { return x; }
  static FUNCRNN_INLINE Stored encode(float x) { return x; }
};

template <class To, class From, class F>
FUNCRNN_INLINE void convert(const View* views, const Operand* operands, Range rows, Size width, F function) {
  View to = operands[0].in(views), from = operands[1].in(views);
  for (Size row = rows.begin; row < rows.end; ++row) {
    To* target = reinterpret_cast<To*>(to.row(row));
    const From* source = reinterpret_cast<const From*>(from.row(row));
    for (Size column = 0; column < width; ++column) target[column] = function(source[column]);
  }
}

template <class T, class Format>
void widen(const View* views, const Operand* operands, Range rows, Size width) {
  convert<T, typename Format::Stored>(views, operands, rows, width, Format::decode);
}

template <class T, class Format>
void narrow(const View* views, const Operand* operands, Range rows, Size width) {
  convert<typename Format::Stored, T>(views, operands, rows, width, Format::encode);
}

}  // namespace
}  // namespace funcrnn

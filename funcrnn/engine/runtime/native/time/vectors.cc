#include "vectors.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace funcrnn::in_time {
namespace {

#define FUNCRNN_EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; ++i)

// A square of kSide by kSide elements, in registers.
template <class Element, int kSide>
struct Tile {
  typedef Element Row __attribute__((vector_size(kSide * sizeof(Element))));
  Row rows[kSide];

  // Swaps the two corners off the diagonal, in every square of twice kStep; and then the same in the smaller squares.
  template <int kStep, int... kLane>
  FUNCRNN_INLINE void transpose(std::integer_sequence<int, kLane...> lanes) {
    FUNCRNN_EACH(i, kSide) {
      if (i & kStep) continue;
      const Row a = rows[i], b = rows[i | kStep];
#ifdef __clang__
      rows[i] = __builtin_shufflevector(a, b, (kLane & kStep ? kSide + kLane - kStep : kLane)...);
      rows[i | kStep] = __builtin_shufflevector(a, b, (kLane & kStep ? kSide + kLane : kLane + kStep)...);
#else
      rows[i] = __builtin_shuffle(a, b, Row{(kLane & kStep ? kSide + kLane - kStep : kLane)...});
      rows[i | kStep] = __builtin_shuffle(a, b, Row{(kLane & kStep ? kSide + kLane : kLane + kStep)...});
#endif
    }
    if constexpr (kStep > 1) transpose<kStep / 2>(lanes);
  }

  static FUNCRNN_INLINE void move(const char* from, Size from_stride, char* to, Size to_stride) {
    Tile tile;
    FUNCRNN_EACH(i, kSide) {
      Row row;
      std::memcpy(&row, from + i * from_stride, sizeof row);
      tile.rows[i] = row;
    }
    tile.template transpose<kSide / 2>(std::make_integer_sequence<int, kSide>());
    FUNCRNN_EACH(i, kSide) {
      const Row row = tile.rows[i];
      std::memcpy(to + i * to_stride, &row, sizeof row);
    }
  }
};

template <class Element, int kSide, bool kIntoBlock>
FUNCRNN_INLINE void move(Transfer t) {
  constexpr Size kSize = sizeof(Element);
  const Size row_bytes = t.width * kSize;
  if (t.length < kSide) {
    for (Size i = 0; i < t.length; ++i) {
      for (Size lane = 0; lane < t.width; ++lane) {
        char *run = t.runs + lane * t.stride + i * kSize, *block = t.block + i * row_bytes + lane * kSize;
        std::memcpy(kIntoBlock ? block : run, kIntoBlock ? run : block, kSize);
      }
    }
    return;
  }
  for (Size lane = 0; lane < t.width; lane += kSide) {
    for (Size next = 0; next < t.length; next += kSide) {
      const Size i = std::min(next, t.length - kSide);  // The last tile may overlap the one before it.
      char *run = t.runs + lane * t.stride + i * kSize, *block = t.block + i * row_bytes + lane * kSize;
      if (next * kSize % 64 == 0) {
        FUNCRNN_EACH(k, kSide) __builtin_prefetch(run + k * t.stride + t.ahead, !kIntoBlock, 2);
      }
      if (kIntoBlock) {
        Tile<Element, kSide>::move(run, t.stride, block, row_bytes);
      } else {
        Tile<Element, kSide>::move(block, row_bytes, run, t.stride);
      }
    }
  }
}

template <class Real>
FUNCRNN_INLINE void add(const char* terms, double* __restrict totals, Size count) {
  for (Size i = 0; i < count; ++i) totals[i] += reinterpret_cast<const Real*>(terms)[i];
}

// The functions above, built for one width of vector.
#define FUNCRNN_VECTORS(Name, bytes, attributes)                                  \
  struct Name {                                                                   \
    static constexpr int kBytes = bytes;                                          \
    template <class Element, int kSide, bool kIntoBlock>                          \
    attributes static void mover(Transfer transfer) {                             \
      move<Element, kSide, kIntoBlock>(transfer);                                 \
    }                                                                             \
    template <class Real>                                                         \
    attributes static void adder(const char* terms, double* totals, Size count) { \
      add<Real>(terms, totals, count);                                            \
    }                                                                             \
  }

FUNCRNN_VECTORS(Narrow, 16, );
#if defined(__x86_64__) && !defined(FUNCRNN_SANITIZE)
FUNCRNN_VECTORS(Avx2, 32, __attribute__((target("avx2,prfchw"))));
FUNCRNN_VECTORS(Avx512, 64, __attribute__((target("avx512f,avx512vl,avx512bw,prfchw"))));
#else
using Avx2 = Narrow;
using Avx512 = Narrow;
#endif

// The largest tile that fits both the vectors and the width.
template <class Vectors, class Element, int kSide = std::min<int>(16, Vectors::kBytes / sizeof(Element))>
Mover largest_mover(Size width, bool into_block) {
  if constexpr (kSide > 2) {
    if (width < kSide) return largest_mover<Vectors, Element, kSide / 2>(width, into_block);
  }
  return into_block ? Vectors::template mover<Element, kSide, true> : Vectors::template mover<Element, kSide, false>;
}

template <class Vectors>
Mover mover_in(Size itemsize, Size width, bool into_block) {
  if (itemsize == 1) return largest_mover<Vectors, uint8_t>(width, into_block);
  if (itemsize == 2) return largest_mover<Vectors, uint16_t>(width, into_block);
  if (itemsize == 4) return largest_mover<Vectors, uint32_t>(width, into_block);
  return largest_mover<Vectors, uint64_t>(width, into_block);
}

template <class Vectors>
Adder adder_in(Size itemsize) {
  return itemsize == 4 ? Vectors::template adder<float> : Vectors::template adder<double>;
}

}  // namespace

Mover mover_for(Size vector_bytes, Size itemsize, Size width, bool into_block) {
  if (vector_bytes >= 64) return mover_in<Avx512>(itemsize, width, into_block);
  if (vector_bytes >= 32) return mover_in<Avx2>(itemsize, width, into_block);
  return mover_in<Narrow>(itemsize, width, into_block);
}

Adder adder_for(Size vector_bytes, Size itemsize) {
  if (vector_bytes >= 64) return adder_in<Avx512>(itemsize);
  return vector_bytes >= 32 ? adder_in<Avx2>(itemsize) : adder_in<Narrow>(itemsize);
}

}  // namespace funcrnn::in_time

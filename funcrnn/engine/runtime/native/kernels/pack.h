// Copies matrices into panels, the order in which the product reads them.
#pragma once

#include "formats.h"

namespace funcrnn {
namespace {

// Calls write(sources, column, count, target) for each row of each panel, where `count` of its columns exist.
// `sources` are the kGroup rows that go into it, with null for those past the last.
template <Size kWidth, Size kRowBytes, Size kGroup, class Write>
FUNCRNN_INLINE void fill_panels(View from, Size depth, Size width, char* panels, Size panel_step, Write write) {
  constexpr Size kRowsAtOnce = 8;  // Few enough streams to read for the prefetcher, and whole runs of lines to write.
  for (Size first = 0; first < depth; first += kRowsAtOnce) {
    const char* sources[kRowsAtOnce];
    for (Size k = 0; k < kRowsAtOnce; ++k) sources[k] = first + k < depth ? from.row(first + k) : nullptr;
    char* panel = panels + first / kGroup * kRowBytes;
    Size column = 0;
    for (; sources[kRowsAtOnce - 1] && column + kWidth <= width; column += kWidth, panel += panel_step) {
      FUNCRNN_UNROLL
      for (Size k = 0; k < kRowsAtOnce; ++k) {
        if (!sources[k]) __builtin_unreachable();
      }
      FUNCRNN_UNROLL
      for (Size k = 0; k < kRowsAtOnce; k += kGroup) write(sources + k, column, kWidth, panel + k / kGroup * kRowBytes);
    }
    for (; column < width; column += kWidth, panel += panel_step) {
      for (Size k = 0; k < kRowsAtOnce && sources[k]; k += kGroup)
        write(sources + k, column, smaller(kWidth, width - column), panel + k / kGroup * kRowBytes);
    }
  }
}

// For panels of kWidth numbers of type S.
template <class S, Size kWidth>
void pack(View from, Size depth, Size width, char* panels, Size panel_step) {
  constexpr Size kRowBytes = kWidth * sizeof(S);
  auto write = [](const char* const* sources, Size column, Size count, char* target)
                   FUNCRNN_LAMBDA { copy_padded<kRowBytes>(*sources + column * sizeof(S), count * sizeof(S), target); };
  fill_panels<kWidth, kRowBytes, 1>(from, depth, width, panels, panel_step, write);
}

// Transposes four columns of four rows. A row of words may start at any byte.
template <class T, Size kWidth>
FUNCRNN_INLINE void transpose_square(const char* const* rows, Size offset, T* target) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(1), may_alias));
  Four a = *(const Four*)(rows[0] + offset), b = *(const Four*)(rows[1] + offset);
  Four c = *(const Four*)(rows[2] + offset), d = *(const Four*)(rows[3] + offset);
  Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  *(Four*)(target + 0 * kWidth) = Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  *(Four*)(target + 1 * kWidth) = Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  *(Four*)(target + 2 * kWidth) = Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  *(Four*)(target + 3 * kWidth) = Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

// Transposes as many whole squares of one panel as it can, and gives the depth that is done. Only AVX-512 has shuffles
// that make this quicker than `transpose_square`.
template <class T, Size kWidth>
Size transpose_panel([[maybe_unused]] View from, [[maybe_unused]] Size depth, [[maybe_unused]] T* target) {
  Size k = 0;
#ifdef FUNCRNN_AVX512
  if constexpr (sizeof(T) == 4 && kWidth == 16) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    for (; k + 16 <= depth; k += 16) {
      __m512i rows[16], woven[16];
      FUNCRNN_UNROLL
      for (int i = 0; i < 16; ++i) rows[i] = _mm512_loadu_si512(from.row(i) + k * sizeof(T));
      // Weaving the first eight rows with the last eight, four times over, transposes them.
      FUNCRNN_UNROLL
      for (int round = 0; round < 4; ++round) {
        FUNCRNN_UNROLL
        for (int i = 0; i < 16; ++i)
          woven[i] = _mm512_permutex2var_epi32(rows[i / 2], i % 2 ? high : low, rows[i / 2 + 8]);
        FUNCRNN_UNROLL
        for (int i = 0; i < 16; ++i) rows[i] = woven[i];
      }
      FUNCRNN_UNROLL
      for (int i = 0; i < 16; ++i) _mm512_storeu_si512(target + (k + i) * kWidth, rows[i]);
    }
  }
#endif
  return k;
}

template <class T, Size kWidth>
void pack_transposed(View from, Size depth, Size width, char* panels, Size panel_step) {
  for (Size first = 0; first < width; first += kWidth, panels += panel_step) {
    T* panel = reinterpret_cast<T*>(panels);
    const Size done = first + kWidth <= width ? transpose_panel<T, kWidth>(from.from_row(first), depth, panel) : 0;
    for (Size column = first; column < first + kWidth; column += 4) {
      T* target = panel + column - first;
      const char* rows[4];
      for (Size i = 0; i < 4; ++i) rows[i] = column + i < width ? from.row(column + i) : nullptr;
      Size k = done;
      for (; rows[3] && k + 4 <= depth; k += 4) transpose_square<T, kWidth>(rows, k * sizeof(T), target + k * kWidth);
      for (; k < depth; ++k) {
        for (Size i = 0; i < 4; ++i) {
          T number = 0;
          if (rows[i]) __builtin_memcpy(&number, rows[i] + k * sizeof(T), sizeof(T));
          target[k * kWidth + i] = number;
        }
      }
    }
  }
}

}  // namespace
}  // namespace funcrnn

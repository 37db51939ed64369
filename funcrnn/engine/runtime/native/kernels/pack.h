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

template <class T, Size kWidth>
void pack_transposed(View from, Size depth, Size width, char* panels, Size panel_step) {
  for (Size column = 0; column < width || column % kWidth; column += 4) {
    T* target = reinterpret_cast<T*>(panels + column / kWidth * panel_step) + column % kWidth;
    const char* rows[4];
    for (Size i = 0; i < 4; ++i) rows[i] = column + i < width ? from.row(column + i) : nullptr;
    Size k = 0;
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

}  // namespace
}  // namespace funcrnn

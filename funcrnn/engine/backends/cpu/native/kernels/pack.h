// Copies matrices into panels, the order in which the product reads them.
#pragma once

#include "simd.h"

namespace funcrnn {
namespace {

template <class T>
constexpr Size kPanelWidth = kPanelBytes / sizeof(T);
constexpr int kPanelVectors = kPanelBytes / kVectorBytes;

template <class T>
void pack(View from, Size depth, Size width, char* panels, Size panel_step) {
  constexpr Size kRowsAtOnce = 8;  // Few enough streams to read for the prefetcher, and whole runs of lines to write.
  for (Size first = 0; first < depth; first += kRowsAtOnce) {
    Size count = smaller(kRowsAtOnce, depth - first);
    const T* rows[kRowsAtOnce];
    for (Size k = 0; k < count; ++k) rows[k] = reinterpret_cast<const T*>(from.row(first + k));
    for (Size column = 0; column < width; column += kPanelWidth<T>) {
      T* target = reinterpret_cast<T*>(panels + column / kPanelWidth<T> * panel_step + first * kPanelBytes);
      Size present = width - column;
      for (Size k = 0; k < count; ++k, target += kPanelWidth<T>) {
        FUNCRNN_UNROLL
        for (Size lane = 0; lane < kPanelWidth<T>; lane += kLanes<T>) {
          if (lane + kLanes<T> <= present) {
            store(target + lane, load(rows[k] + column + lane));
          } else {
            store(target + lane, lane < present ? load_first(rows[k] + column + lane, present - lane) : Register<T>{});
          }
        }
      }
    }
  }
}

// Transposes four columns of four rows.
template <class T>
FUNCRNN_INLINE void transpose_square(const T* const* rows, Size k, T* target) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));
  Four a = *(const Four*)(rows[0] + k), b = *(const Four*)(rows[1] + k);
  Four c = *(const Four*)(rows[2] + k), d = *(const Four*)(rows[3] + k);
  Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  *(Four*)(target + 0 * kPanelWidth<T>) = Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  *(Four*)(target + 1 * kPanelWidth<T>) = Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  *(Four*)(target + 2 * kPanelWidth<T>) = Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  *(Four*)(target + 3 * kPanelWidth<T>) = Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

template <class T>
void pack_transposed(View from, Size depth, Size width, char* panels, Size panel_step) {
  for (Size column = 0; column < width || column % kPanelWidth<T>; column += 4) {
    T* target = reinterpret_cast<T*>(panels + column / kPanelWidth<T> * panel_step) + column % kPanelWidth<T>;
    const T* rows[4];
    for (Size i = 0; i < 4; ++i) rows[i] = column + i < width ? reinterpret_cast<T*>(from.row(column + i)) : nullptr;
    Size k = 0;
    for (; rows[3] && k + 4 <= depth; k += 4) transpose_square(rows, k, target + k * kPanelWidth<T>);
    for (; k < depth; ++k) {
      for (Size i = 0; i < 4; ++i) target[k * kPanelWidth<T> + i] = rows[i] ? rows[i][k] : 0;
    }
  }
}

}  // namespace
}  // namespace funcrnn

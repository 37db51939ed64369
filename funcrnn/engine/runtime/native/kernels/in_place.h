// Products with a matrix that is read where it lies, from start to end: quicker than packing it, for a few rows.
#pragma once

#include "multiply.h"

namespace funcrnn {
namespace {

// Part of a product's target. It is written over and over, so it is kept on this thread's stack: in the target itself,
// a neighbouring core's prefetcher would keep taking the lines at its edge.
template <class T>
struct PartialSums {
  static constexpr Size kMostRows = 16, kCapacity = (32 << 10) / sizeof(T);

  Range rows, columns;
  Size stride;
  alignas(kPanelBytes) T numbers[kCapacity + kMostRows * kPanelWidth<T>];
};

template <class F>
FUNCRNN_INLINE const typename F::Stored* stored_row(const Term& term, Size k) {
  return reinterpret_cast<const typename F::Stored*>(term.right + k * term.panel_step);
}

// Adds kDepth rows of the right factor, from row k and scaled by the left, to kHeight rows of the sums.
template <class F, int kHeight, int kDepth, class T = typename F::Real>
FUNCRNN_INLINE void add_scaled_rows(const Term& term, Size row, Size k, PartialSums<T>& partial) {
  const Size width = partial.columns.size(), stride = partial.stride;
  T* target = partial.numbers + (row - partial.rows.begin) * stride;
  Register<T> scales[kHeight][kDepth];
  const typename F::Stored* right[kDepth];
  FUNCRNN_UNROLL
  for (int n = 0; n < kHeight * kDepth; ++n) {
    int i = n / kDepth, j = n % kDepth;
    scales[i][j] = splat(reinterpret_cast<T*>(term.left.row(row + i))[k + j]);
    right[j] = stored_row<F>(term, k + j) + partial.columns.begin;
  }
  auto add_at = [&](Size column, Size count) FUNCRNN_LAMBDA {
    Register<T> sums[kHeight];
    FUNCRNN_UNROLL
    for (int i = 0; i < kHeight; ++i) sums[i] = load(target + i * stride + column);
    FUNCRNN_UNROLL
    for (int j = 0; j < kDepth; ++j) {
      Register<T> passing = count == kLanes<T> ? F::right(right[j] + column) : F::first(right[j] + column, count);
      FUNCRNN_UNROLL
      for (int i = 0; i < kHeight; ++i) sums[i] = multiply_add(scales[i][j], passing, sums[i]);
    }
    FUNCRNN_UNROLL
    for (int i = 0; i < kHeight; ++i) store(target + i * stride + column, sums[i]);
  };
  Size column = 0;
  for (; column + kLanes<T> <= width; column += kLanes<T>) add_at(column, kLanes<T>);
  if (column < width) add_at(column, width - column);
}

template <class F, int kDepth, class T = typename F::Real>
void add_scaled_rows_to_all(const Term& term, Size k, PartialSums<T>& partial) {
  constexpr int kHeight = F::kAccumulators >= 24 ? 4 : 2;
  Size row = partial.rows.begin;
  for (; row + kHeight <= partial.rows.end; row += kHeight) add_scaled_rows<F, kHeight, kDepth>(term, row, k, partial);
  for (; row < partial.rows.end; ++row) add_scaled_rows<F, 1, kDepth>(term, row, k, partial);
}

template <class F, class T = typename F::Real>
void multiply_part(const Multiplication& product, PartialSums<T>& partial) {
  const Term& term = product.term;
  const Size fours = term.depth / 4 * 4, column = partial.columns.begin;
  partial.stride = ((partial.columns.size() + kPanelWidth<T> - 1) / kPanelWidth<T> | 1) * kPanelWidth<T>;
  __builtin_memset(partial.numbers, 0, partial.rows.size() * partial.stride * sizeof(T));
  for (Size k = 0; k < fours; k += 4)
    add_scaled_rows_to_all<F, 4>(term, product.backwards ? fours - 4 - k : k, partial);
  for (Size k = fours; k < term.depth; ++k) add_scaled_rows_to_all<F, 1>(term, k, partial);
  for (Size row = partial.rows.begin; row < partial.rows.end; ++row) {
    const T* addend = product.addend.base ? reinterpret_cast<T*>(product.addend.row(row)) + column : nullptr;
    write_ragged(partial.numbers + (row - partial.rows.begin) * partial.stride, partial.columns.size(),
                 scales_from<F>(product, column), addend, reinterpret_cast<T*>(product.target.row(row)) + column);
  }
}

template <class F, class T = typename F::Real>
void multiply_in_place(const Multiplication& product) {
  PartialSums<T> partial;
  for (Size row = product.rows.begin; row < product.rows.end; row += partial.kMostRows) {
    partial.rows = {row, smaller(row + partial.kMostRows, product.rows.end)};
    const Size at_once = partial.kCapacity / partial.rows.size() & -kPanelWidth<T>;
    for (Size column = 0; column < product.width; column += at_once) {
      partial.columns = {column, smaller(column + at_once, product.width)};
      multiply_part<F>(product, partial);
    }
  }
}

template <class F, int kCount, class T = typename F::Real>
FUNCRNN_INLINE void dots(const T* left, const Term& term, Size column, const T* scales, const T* addend, T* target) {
  Register<T> sums[kCount] = {};
  auto right = [&](int j) FUNCRNN_LAMBDA { return stored_row<F>(term, column + j); };
  Size k = 0;
  for (; k + kLanes<T> <= term.depth; k += kLanes<T>) {
    FUNCRNN_UNROLL
    for (int j = 0; j < kCount; ++j) sums[j] = multiply_add(load(left + k), F::right(right(j) + k), sums[j]);
  }
  FUNCRNN_UNROLL
  for (int j = 0; j < kCount; ++j) {
    Size rest = term.depth - k;
    if (rest) sums[j] = multiply_add(load_first(left + k, rest), F::first(right(j) + k, rest), sums[j]);
    if (scales) {
      sums[j] *= scales[column + j];
      keep_rounded(sums[j]);
    }
    target[column + j] = sum_of_lanes<T>(sums[j]) + (addend ? addend[column + j] : 0);
  }
}

template <class F, class T = typename F::Real>
void multiply_transposed(const Multiplication& product) {
  constexpr int kAtOnce = 8;
  const Term term = product.term;
  const T* scales = scales_from<F>(product, 0);
  for (Size done = 0, last = (product.width - 1) / kAtOnce * kAtOnce; done <= last; done += kAtOnce) {
    const Size column = product.backwards ? last - done : done;
    for (Size row = product.rows.begin; row < product.rows.end; ++row) {
      const T* left = reinterpret_cast<T*>(term.left.row(row));
      const T* addend = product.addend.base ? reinterpret_cast<T*>(product.addend.row(row)) : nullptr;
      T* target = reinterpret_cast<T*>(product.target.row(row));
      if (column + kAtOnce <= product.width) {
        dots<F, kAtOnce>(left, term, column, scales, addend, target);
      } else {
        for (Size one = column; one < product.width; ++one) dots<F, 1>(left, term, one, scales, addend, target);
      }
    }
  }
}

}  // namespace
}  // namespace funcrnn

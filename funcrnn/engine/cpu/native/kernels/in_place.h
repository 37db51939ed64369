// Products with a matrix that is read where it lies, from start to end: quicker than packing it, for a few rows.
#pragma once

#include "operations.h"

namespace funcrnn {
namespace {

// Adds kDepth rows of the right factor, from row k and scaled by the left, to kHeight rows of the target.
template <class T, int kHeight, int kDepth>
FUNCRNN_INLINE void add_scaled_rows(const Multiplication& product, Size row, Size k) {
  const Term& term = product.terms[0];
  const Size width = product.width;
  Register<T> scales[kHeight][kDepth];
  T* target[kHeight];
  const T* right[kDepth];
  FUNCRNN_UNROLL
  for (int n = 0; n < kHeight * kDepth; ++n) {
    int i = n / kDepth, j = n % kDepth;
    scales[i][j] = splat(reinterpret_cast<T*>(term.left.row(row + i))[k + j]);
    target[i] = reinterpret_cast<T*>(product.target.row(row + i));
    right[j] = reinterpret_cast<const T*>(term.right + (k + j) * term.panel_step);
  }
  auto add_at = [&](Size column, auto read, auto write) FUNCRNN_LAMBDA {
    Register<T> sums[kHeight];
    FUNCRNN_UNROLL
    for (int i = 0; i < kHeight; ++i) sums[i] = read(target[i] + column);
    FUNCRNN_UNROLL
    for (int j = 0; j < kDepth; ++j) {
      Register<T> passing = read(right[j] + column);
      FUNCRNN_UNROLL
      for (int i = 0; i < kHeight; ++i) sums[i] = multiply_add(scales[i][j], passing, sums[i]);
    }
    FUNCRNN_UNROLL
    for (int i = 0; i < kHeight; ++i) write(target[i] + column, sums[i]);
  };
  Size column = 0;
  for (; column + kLanes<T> <= width; column += kLanes<T>) {
    add_at(
        column, [](const T* from) FUNCRNN_LAMBDA { return load(from); },
        [](T* to, Register<T> x) FUNCRNN_LAMBDA { store(to, x); });
  }
  if (Size rest = width - column) {
    add_at(
        column, [&](const T* from) FUNCRNN_LAMBDA { return load_first(from, rest); },
        [&](T* to, Register<T> x) FUNCRNN_LAMBDA { store_first(to, x, rest); });
  }
}

template <class T, int kDepth>
void add_scaled_rows_to_all(const Multiplication& product, Size k) {
  constexpr int kHeight = FUNCRNN_ACCUMULATORS >= 24 ? 4 : 2;
  Size row = product.rows.begin;
  for (; row + kHeight <= product.rows.end; row += kHeight) add_scaled_rows<T, kHeight, kDepth>(product, row, k);
  for (; row < product.rows.end; ++row) add_scaled_rows<T, 1, kDepth>(product, row, k);
}

template <class T>
void multiply_in_place(const Multiplication& product) {
  for (Size row = product.rows.begin, bytes = product.width * sizeof(T); row < product.rows.end; ++row) {
    if (!product.addend.base) {
      __builtin_memset(product.target.row(row), 0, bytes);
    } else if (product.addend.row(row) != product.target.row(row)) {
      __builtin_memmove(product.target.row(row), product.addend.row(row), bytes);
    }
  }
  const Size depth = product.terms[0].depth, fours = depth / 4 * 4;
  for (Size k = 0; k < fours; k += 4) add_scaled_rows_to_all<T, 4>(product, product.backwards ? fours - 4 - k : k);
  for (Size k = fours; k < depth; ++k) add_scaled_rows_to_all<T, 1>(product, k);
}

template <class T, int kCount>
FUNCRNN_INLINE void dots(const T* left, const Term& term, Size column, const T* addend, T* target) {
  Register<T> sums[kCount] = {};
  auto right = [&](int j)
                   FUNCRNN_LAMBDA { return reinterpret_cast<const T*>(term.right + (column + j) * term.panel_step); };
  Size k = 0;
  for (; k + kLanes<T> <= term.depth; k += kLanes<T>) {
    FUNCRNN_UNROLL
    for (int j = 0; j < kCount; ++j) sums[j] = multiply_add(load(left + k), load(right(j) + k), sums[j]);
  }
  FUNCRNN_UNROLL
  for (int j = 0; j < kCount; ++j) {
    Size rest = term.depth - k;
    if (rest) sums[j] = multiply_add(load_first(left + k, rest), load_first(right(j) + k, rest), sums[j]);
    target[column + j] = combine_lanes<T, Add>(sums[j]) + (addend ? addend[column + j] : 0);
  }
}

template <class T>
void multiply_transposed(const Multiplication& product) {
  constexpr int kAtOnce = 8;
  const Term term = product.terms[0];
  for (Size done = 0, last = (product.width - 1) / kAtOnce * kAtOnce; done <= last; done += kAtOnce) {
    const Size column = product.backwards ? last - done : done;
    for (Size row = product.rows.begin; row < product.rows.end; ++row) {
      const T* left = reinterpret_cast<T*>(term.left.row(row));
      const T* addend = product.addend.base ? reinterpret_cast<T*>(product.addend.row(row)) : nullptr;
      T* target = reinterpret_cast<T*>(product.target.row(row));
      if (column + kAtOnce <= product.width) {
        dots<T, kAtOnce>(left, term, column, addend, target);
      } else {
        for (Size one = column; one < product.width; ++one) dots<T, 1>(left, term, one, addend, target);
      }
    }
  }
}

}  // namespace
}  // namespace funcrnn

// The product with a transposed matrix that is read where it lies: quicker than packing it, for a few rows.
#pragma once

#include "operations.h"

namespace funcrnn {
namespace {

template <class T, int kCount>
FUNCRNN_INLINE void dots(const T* left, const Term& term, Size column, const T* addend, T* target) {
  Register<T> sums[kCount] = {};
  auto right = [&](int j)
                   FUNCRNN_LAMBDA { return reinterpret_cast<const T*>(term.right + (column + j) * term.right_step); };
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
  for (Size column = 0; column < product.width; column += kAtOnce) {
    for (Size row = product.rows.begin; row < product.rows.end; ++row) {
      const T* left = reinterpret_cast<T*>(term.left.row(row));
      const T* addend = product.addend.base ? reinterpret_cast<T*>(product.addend.row(row)) : nullptr;
      T* target = reinterpret_cast<T*>(product.target.row(row));
      if (column + kAtOnce <= product.width) {
        dots<T, kAtOnce>(left, term, column, addend, target);
      } else {
        for (Size last = column; last < product.width; ++last) dots<T, 1>(left, term, last, addend, target);
      }
    }
  }
}

}  // namespace
}  // namespace funcrnn

// The loops that carry a formula along rows.
#pragma once

#include "maths.h"

namespace funcrnn {
namespace {

// A Formula has kSources, kInStep (how many registers to bundle), kLong and `static V of(const V* sources)`.
template <class T, class Formula>
struct RowReader {
  static constexpr int kSources = Formula::kSources;

  // The formula's values along one row.
  struct Row {
    const T* sources[kSources];

    template <int N>
    FUNCRNN_INLINE Bundle<T, N> at(Size column) const {
      Bundle<T, N> x[kSources];
      FUNCRNN_UNROLL
      for (int s = 0; s < kSources; ++s) x[s] = Bundle<T, N>::read(sources[s] + column);
      return Formula::of(x);
    }

    FUNCRNN_INLINE Register<T> first(Size column, Size count) const {
      Bundle<T, 1> x[kSources];
      FUNCRNN_UNROLL
      for (int s = 0; s < kSources; ++s) x[s].part[0] = load_first(sources[s] + column, count);
      return Formula::of(x).part[0];
    }
  };

  View from[kSources];

  FUNCRNN_INLINE RowReader(const View* views, const Operand* operands) {
    FUNCRNN_UNROLL
    for (int s = 0; s < kSources; ++s) from[s] = operands[s + 1].in(views);
  }

  FUNCRNN_INLINE Row row(Size i) const {
    Row row;
    FUNCRNN_UNROLL
    for (int s = 0; s < kSources; ++s) row.sources[s] = reinterpret_cast<const T*>(from[s].row(i));
    return row;
  }
};

// For a long formula, the columns that fill no bundle in one row are bundled across N rows.
template <class T, class Formula, int N>
FUNCRNN_INLINE void map_across_rows(const RowReader<T, Formula>& reader, View to, Size row, Range columns) {
  for (Size column = columns.begin; column < columns.end; column += kLanes<T>) {
    const Size count = smaller(kLanes<T>, columns.end - column);
    Bundle<T, N> x[Formula::kSources];
    FUNCRNN_UNROLL
    for (int n = 0; n < N * Formula::kSources; ++n) {
      x[n / N].part[n % N] = load_first(reader.row(row + n % N).sources[n / N] + column, count);
    }
    const Bundle<T, N> result = Formula::of(x);
    FUNCRNN_UNROLL
    for (int i = 0; i < N; ++i) {
      T* target = reinterpret_cast<T*>(to.row(row + i)) + column;
      count == kLanes<T> ? store(target, result.part[i]) : store_first(target, result.part[i], count);
    }
  }
}

template <class T, class Formula>
void map(const View* views, const Operand* operands, Range rows, Size width) {
  constexpr int kInStep = sizeof(T) == 4 ? Formula::kInStep : 1;
  const RowReader<T, Formula> reader(views, operands);
  const View to = operands[0].in(views);
  const Size bundled = kInStep > 1 ? width & -(kInStep * kLanes<T>) : 0;
  Size ends_done = rows.begin;
  if constexpr (kInStep > 1 && Formula::kLong) {
    for (; bundled < width && ends_done + kInStep <= rows.end; ends_done += kInStep) {
      map_across_rows<T, Formula, kInStep>(reader, to, ends_done, {bundled, width});
    }
  }
  for (Size row = bundled ? rows.begin : ends_done; row < rows.end; ++row) {
    T* target = reinterpret_cast<T*>(to.row(row));
    const auto values = reader.row(row);
    Size column = 0;
    for (; column < bundled; column += kInStep * kLanes<T>) values.template at<kInStep>(column).write(target + column);
    if (column == width || (Formula::kLong && row < ends_done)) continue;
    for (; column + kLanes<T> <= width; column += kLanes<T>) values.template at<1>(column).write(target + column);
    if (column < width) store_first(target + column, values.first(column, width - column), width - column);
  }
}

template <class T>
void repeat(const View* views, const Operand* operands, Range rows, Size width) {
  View to = operands[0].in(views), from = operands[1].in(views);
  for (Size row = rows.begin; row < rows.end; ++row) {
    T* target = reinterpret_cast<T*>(to.row(row));
    Register<T> x = splat(*reinterpret_cast<const T*>(from.row(row)));
    Size column = 0;
    for (; column + kLanes<T> <= width; column += kLanes<T>) store(target + column, x);
    if (column < width) store_first(target + column, x, width - column);
  }
}

template <class T, int kDistance, int... kLane>
FUNCRNN_INLINE Register<T> exchanged(Register<T> x) {
  if constexpr (sizeof...(kLane) == kLanes<T>) {
    return Register<T>{x[kLane ^ kDistance]...};
  } else {
    return exchanged<T, kDistance, kLane..., sizeof...(kLane)>(x);
  }
}

template <class T, class Formula>
FUNCRNN_INLINE Register<T> combine(Register<T> a, Register<T> b) {
  Bundle<T, 1> x[2];
  x[0].part[0] = a;
  x[1].part[0] = b;
  return Formula::of(x).part[0];
}

template <class T, class Formula, int kDistance = kLanes<T> / 2>
FUNCRNN_INLINE T combine_lanes(Register<T> x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return combine_lanes<T, Formula, kDistance / 2>(combine<T, Formula>(x, exchanged<T, kDistance>(x)));
  }
}

// Reduces the Terms of each row by a Formula of two sources. kNeutral is the sign of its neutral element, which is
// infinite, or 0 for zero.
template <class T, class Formula, int kNeutral, class Terms>
void reduce(const View* views, const Operand* operands, Range rows, Size width) {
  Register<T> neutral = splat(T(kNeutral ? kNeutral * kInfinity : 0)), lane = {};
  for (Size i = 0; i < kLanes<T>; ++i) lane[i] = i;
  const RowReader<T, Terms> reader(views, operands);
  for (Size row = rows.begin; row < rows.end; ++row) {
    const auto terms = reader.row(row);
    Bundle<T, 4> wide[2] = {kNeutral ? kNeutral * kInfinity : 0};
    Size column = 0;
    for (; column + 4 * kLanes<T> <= width; column += 4 * kLanes<T>) {
      wide[1] = terms.template at<4>(column);
      wide[0] = Formula::of(wide);
    }
    const Register<T>* parts = wide[0].part;
    Register<T> all =
        combine<T, Formula>(combine<T, Formula>(parts[0], parts[1]), combine<T, Formula>(parts[2], parts[3]));
    for (; column < width; column += kLanes<T>) {
      Size count = smaller(kLanes<T>, width - column);
      all = combine<T, Formula>(all, lane < T(count) ? terms.first(column, count) : neutral);
    }
    *reinterpret_cast<T*>(operands[0].in(views).row(row)) = combine_lanes<T, Formula>(all);
  }
}

// The totals are float64, so that a sum over a million steps keeps its digits.
template <class T>
void add_rows(View from, Range rows, Size width, double* totals) {
  using V = Bundle<T, 4>;
  constexpr Size kStep = 4 * kLanes<T>;
  T sums[kStep];
  Size column = 0;
  for (; column + kStep <= width; column += kStep) {
    V sum = 0;
    for (Size row = rows.begin; row < rows.end; ++row)
      sum = sum + V::read(reinterpret_cast<T*>(from.row(row)) + column);
    sum.write(sums);
    for (Size i = 0; i < kStep; ++i) totals[column + i] += sums[i];
  }
  for (; column < width; column += kLanes<T>) {
    Size count = smaller(kLanes<T>, width - column);
    Register<T> sum = {};
    for (Size row = rows.begin; row < rows.end; ++row)
      sum += load_first(reinterpret_cast<T*>(from.row(row)) + column, count);
    store(sums, sum);
    for (Size i = 0; i < count; ++i) totals[column + i] += sums[i];
  }
}

}  // namespace
}  // namespace funcrnn

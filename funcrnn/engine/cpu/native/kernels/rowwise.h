// The loops that carry a formula along rows.
#pragma once

#include "maths.h"

namespace funcrnn {
namespace {

// A Formula has kSources, kInStep (how many registers to bundle) and `static V of(const V* sources)`.
template <class T, class Formula, int N>
FUNCRNN_INLINE Size map_bundles(T* target, const T* const* sources, Size column, Size width) {
  for (; column + N * kLanes<T> <= width; column += N * kLanes<T>) {
    Bundle<T, N> x[Formula::kSources];
    FUNCRNN_UNROLL
    for (int s = 0; s < Formula::kSources; ++s) x[s] = Bundle<T, N>::read(sources[s] + column);
    Formula::of(x).write(target + column);
  }
  return column;
}

template <class T, class Formula>
void map(const View* views, const Operand* operands, Range rows, Size width) {
  constexpr int kSources = Formula::kSources;
  View from[kSources], to = operands[0].in(views);
  FUNCRNN_UNROLL
  for (int s = 0; s < kSources; ++s) from[s] = operands[s + 1].in(views);
  for (Size row = rows.begin; row < rows.end; ++row) {
    T* target = reinterpret_cast<T*>(to.row(row));
    const T* sources[kSources];
    FUNCRNN_UNROLL
    for (int s = 0; s < kSources; ++s) sources[s] = reinterpret_cast<const T*>(from[s].row(row));
    Size column = 0;
    if constexpr (Formula::kInStep > 1 && sizeof(T) == 4) {
      column = map_bundles<T, Formula, Formula::kInStep>(target, sources, column, width);
    }
    column = map_bundles<T, Formula, 1>(target, sources, column, width);
    if (column == width) continue;
    Bundle<T, 1> x[kSources];
    FUNCRNN_UNROLL
    for (int s = 0; s < kSources; ++s) x[s].part[0] = load_first(sources[s] + column, width - column);
    store_first(target + column, Formula::of(x).part[0], width - column);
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

// The Formula has two sources. kNeutral is the sign of its neutral element, which is infinite, or 0 for zero.
template <class T, class Formula, int kNeutral>
void reduce(const View* views, const Operand* operands, Range rows, Size width) {
  constexpr Size kStep = kLanes<T>;
  View to = operands[0].in(views), from = operands[1].in(views);
  Register<T> neutral = splat(T(kNeutral ? kNeutral * kInfinity : 0)), lane = {};
  for (Size i = 0; i < kStep; ++i) lane[i] = i;
  for (Size row = rows.begin; row < rows.end; ++row) {
    const T* source = reinterpret_cast<const T*>(from.row(row));
    Register<T> even = neutral, odd = neutral;
    Size column = 0;
    for (; column + 2 * kStep <= width; column += 2 * kStep) {
      even = combine<T, Formula>(even, load(source + column));
      odd = combine<T, Formula>(odd, load(source + column + kStep));
    }
    for (; column < width; column += kStep) {
      Size count = smaller(kStep, width - column);
      even = combine<T, Formula>(even, lane < T(count) ? load_first(source + column, count) : neutral);
    }
    *reinterpret_cast<T*>(to.row(row)) = combine_lanes<T, Formula>(combine<T, Formula>(even, odd));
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

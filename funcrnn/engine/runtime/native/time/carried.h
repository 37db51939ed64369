// Compares states, in the parts that the chunks carry. The others are running totals, which no guess can reach.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernel.h"

namespace funcrnn::in_time {

class Carried {
 public:
  explicit Carried(const KernelCode& lanes) : arrays_(lanes.arrays) {}

  bool have_met(const State& a, const State& b) const {
    return std::all_of(arrays_.begin(), arrays_.end(), [&](const Array* part) {
      const Size at = part->offset;
      return part->role != Role::kFirst || !std::memcmp(a.data() + at, b.data() + at, part->bytes());
    });
  }

  // The largest difference in any real number.
  double gap_between(const State& a, const State& b) const {
    double gap = 0;
    each_real([&](Size at, Size bytes) { gap = std::max(gap, std::abs(real(a, at, bytes) - real(b, at, bytes))); });
    return gap;
  }

  bool has_nan(const State& state) const {
    bool found = false;
    each_real([&](Size at, Size bytes) { found = found || std::isnan(real(state, at, bytes)); });
    return found;
  }

  void copy_nans(const State& from, State& to) const {
    each_real([&](Size at, Size bytes) {
      if (std::isnan(real(from, at, bytes))) std::memcpy(&to[at], &from[at], bytes);
    });
  }

 private:
  static double real(const State& state, Size at, Size bytes) {
    if (bytes == sizeof(float)) return *reinterpret_cast<const float*>(&state[at]);
    return *reinterpret_cast<const double*>(&state[at]);
  }

  // Calls visit(place in a `State`, bytes) for each real number.
  template <class F>
  void each_real(F visit) const {
    for (const Array* part : arrays_) {
      if (part->role != Role::kFirst || !part->is_real) continue;
      for (Size i = 0; i < part->inner; ++i) visit(part->offset + i * part->itemsize, part->itemsize);
    }
  }

  const std::vector<const Array*>& arrays_;
};

}  // namespace funcrnn::in_time

// Foretells the parts of a state that depend on no input, once they have begun to repeat.
//
// A Kalman filter's covariance is such a part. On paper it settles on one value, but in floating point it often ends up
// going round a few neighbouring ones. Two runs that are out of step in that cycle never meet.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "plan.h"

namespace funcrnn::in_time {

class Cycle {
 public:
  explicit Cycle(const Plan& plan) {
    for (const Array& array : plan.arrays) {
      if (array.role == Role::kFirst && array.settles) parts_.push_back(&array);
    }
  }

  bool is_known() const { return parts_.empty() || period_ > 0; }

  // Takes the true state at each step in turn, until the cycle is known.
  void observe(Size step, const State& state) {
    const Size seen = step - first_step_;
    if (!states_.empty() && repeats_first(state)) {
      period_ = seen;
      return;
    }
    // As in Brent's method, the search starts again at growing intervals, since the first state may be off the cycle.
    if (states_.empty() || seen >= std::clamp<Size>(step / 3, kShortestSearch, kLongestSearch)) {
      states_.clear();
      first_step_ = step;
    }
    states_.insert(states_.end(), state.begin(), state.end());
  }

  // Sets those parts of `state` to what they are at this later step.
  void foretell(Size step, State& state) const {
    for (const Array* part : parts_) {
      const char* known = states_.data() + (step - first_step_) % period_ * state.size();
      std::memcpy(state.data() + part->offset, known + part->offset, part->bytes());
    }
  }

 private:
  // Of 60 random filters with up to 6 states, none had a period over 14. With 8 states the longest was 2,575.
  static constexpr Size kShortestSearch = 16, kLongestSearch = 4096;

  bool repeats_first(const State& state) const {
    return std::all_of(parts_.begin(), parts_.end(), [&](const Array* part) {
      return !std::memcmp(state.data() + part->offset, states_.data() + part->offset, part->bytes());
    });
  }

  std::vector<const Array*> parts_;
  std::vector<char> states_;  // From `first_step_` on, one after another.
  Size first_step_ = 0, period_ = 0;
};

}  // namespace funcrnn::in_time

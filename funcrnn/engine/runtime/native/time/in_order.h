// Runs a kernel over any range of a loop's steps, one step after another.
#pragma once

#include "kernel.h"

namespace funcrnn::in_time {

class InOrder {
 public:
  InOrder(const Plan& plan, const KernelCode& code, Arena& arena);

  // Advances the kernel's parts of `state`, writes its outputs, and adds to its totals.
  void run(const Pool& pool, Steps range, State& state) { advance(pool, range, state, true); }

  // The same on this thread, but it leaves the totals as they are.
  void rehearse(Steps range, State& state) { advance(kNoThreads, range, state, false); }

  // Whether it must copy its streams to run on only some of the steps.
  bool copies() const { return most_copied_ > 0; }

 private:
  void advance(const Pool& pool, Steps range, State& state, bool adds);
  void call(const Pool& pool, Steps range, State& state, bool adds);

  const Plan& plan_;
  const std::vector<const Array*>& arrays_;
  Kernel kernel_;
  std::vector<char*> own_;  // For each array, the memory that stands in for it, or null.
  std::vector<void*> buffers_;
  Size most_copied_ = 0;  // In steps.
};

}  // namespace funcrnn::in_time

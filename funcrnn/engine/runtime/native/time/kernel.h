// A compiled loop, and the arrays of a plan that it takes.
#pragma once

#include <vector>

#include "../generated.h"
#include "plan.h"

namespace funcrnn::in_time {

struct KernelCode {
  const int64_t* words;  // As `Generated` takes them.
  size_t count;
  std::vector<const Array*> arrays;  // Its operands, and then its results. Empty if the plan has no such kernel.
};

// Not for use by two threads.
struct Kernel : Generated {
  Kernel(const KernelCode& code, Arena& arena) : Generated(code.words, code.count, arena) {}
};

// For a kernel that is to stay on the calling thread.
inline const Pool kNoThreads = {1, nullptr};

}  // namespace funcrnn::in_time

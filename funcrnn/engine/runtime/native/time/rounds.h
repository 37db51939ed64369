// Runs a loop in parallel in time, for as long as that pays.
#pragma once

#include "kernel.h"

namespace funcrnn::in_time {

// ../../../targets/time/stages.py says which parts of the state go to which.
struct Kernels {
  KernelCode whole;  // The plain loop.
  KernelCode lanes;  // The same with a chunk in each lane, but without what `after` does.
  KernelCode ahead;  // The counters, from which the chunks get their starts.
  KernelCode after;  // The running totals, from the terms that `lanes` passes on.
};

// Writes the loop's results, and gives the number of steps that ran in parallel.
Size run_loop(Plan& plan, const Kernels& kernels, const Pool& pool);

}  // namespace funcrnn::in_time

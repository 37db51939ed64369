// What the runtime keeps for one call of a compiled loop, and for each thread that runs its tasks.
#pragma once

#include <atomic>
#include <exception>
#include <vector>

#include "routines.h"

namespace funcrnn {

// The functions through which generated code reaches the runtime. ../../targets/c/source.py declares the same.
struct Services {
  // Runs the routine that has this place in the loop's list. Gives 1 if the task must end, and else 0.
  int (*call)(Services* services, int64_t routine, void* const* buffers, const int64_t* settings);
};

// What all tasks share.
struct Run {
  std::vector<Routine> routines;
  const void* xla_api = nullptr;  // These two are for routines that call XLA's own handlers.
  void* xla_context = nullptr;
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;  // The first. It is read only once every task has ended.
};

class Task : public Services {
 public:
  explicit Task(Run& run);

  Run& run;
};

}  // namespace funcrnn

// What the runtime keeps for one call of a compiled loop, and for each thread that runs its tasks.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <map>
#include <mutex>
#include <vector>

#include "memory.h"
#include "outer_sums.h"
#include "product.h"
#include "routines.h"
#include "threads.h"

namespace funcrnn {

// The functions through which generated code reaches the runtime. ../../targets/c/task.py declares the same.
struct Services {
  // Runs the routine that has this place in the loop's list. Gives 1 if the task must end, and else 0.
  int (*call)(Services* services, int64_t routine, void* const* buffers, const int64_t* settings);
  // Calls work(frame, piece) for each piece below `pieces`, on the task's team, and waits.
  void (*share)(Services* services, int (*work)(const void* frame, ptrdiff_t piece), const void* frame,
                ptrdiff_t pieces);
};

// What all tasks share.
class Run {
 public:
  explicit Run(Arena& arena) : arena_(arena) {}

  // Memory on pages of its own, until the call ends. Any thread may ask.
  char* take(Size bytes);

  std::vector<Routine> routines;
  std::map<Size, Product> products;  // Made before any task starts, and then only read.
  const void* xla_api = nullptr;     // These two are for routines that call XLA's own handlers.
  void* xla_context = nullptr;
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;  // The first. It is read only once every task has ended.

 private:
  Arena& arena_;
  std::mutex mutex_;
};

// One thread's state, which lasts from one of its tasks to the next.
class Task : public Services {
 public:
  explicit Task(Run& run);

  // Calls work(piece) for each piece below `pieces`, and waits. `work` must not throw.
  template <class F>
  void share(Size pieces, const F& work) {
    if (team) return team->share(pieces, work);
    for (Size piece = 0; piece < pieces; ++piece) work(piece);
  }

  // At least so many bytes, which the next call of this may take back.
  char* workspace(Size bytes);

  Run& run;
  ThreadTeam* team = nullptr;
  Size members = 1;  // The threads that the team should have.
  std::map<Size, OuterSums> sums;

 private:
  char* workspace_ = nullptr;
  Size workspace_bytes_ = 0;
};

}  // namespace funcrnn

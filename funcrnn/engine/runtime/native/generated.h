// Runs the code that ../../targets/c generates.
#pragma once

#include <memory>
#include <vector>

#include "loader.h"
#include "task.h"

namespace funcrnn {

class Generated {
 public:
  // `words` is what `CompiledLoop.words` gives. Throws std::runtime_error if the code does not load.
  Generated(const int64_t* words, size_t count, Arena& arena);

  // Runs every task, and throws what a routine threw. Later calls must have the same fixed operands: what was packed
  // is kept.
  void run(const Pool& pool, void* const* buffers, Size steps);

  Run& shared() { return run_; }

 private:
  using Function = void (*)(void* const* buffers, char* scratch, ptrdiff_t steps, ptrdiff_t task, int is_first,
                            Services* services);

  struct Worker {
    Task task;
    char* scratch;
    bool is_first;
  };

  void take_tasks(Worker& worker, std::atomic<Size>& next, void* const* buffers, Size steps);

  Size tasks_, members_;
  bool needs_setup_;
  std::shared_ptr<const Library> library_;
  Function function_;
  Run run_;
  std::vector<Worker> workers_;
};

}  // namespace funcrnn

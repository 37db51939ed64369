// A compiled loop, and the arrays of a plan that it takes.
#pragma once

#include <memory>
#include <vector>

#include "../loader.h"
#include "../threads.h"
#include "plan.h"

namespace funcrnn::in_time {

struct KernelCode {
  const int64_t* words;  // The tasks, the workers, the bytes of scratch, and then the library.
  size_t count;
  std::vector<const Array*> arrays;  // Its operands, and then its results. Empty if the plan has no such kernel.
};

// Not for use by two threads.
class Kernel {
 public:
  Kernel(const KernelCode& code, Arena& arena);

  void run(const Pool& pool, void* const* buffers, Size steps);

 private:
  struct Worker {
    char* scratch;
    bool is_first;
  };

  std::shared_ptr<const Library> library_;
  void (*task_)(void* const* buffers, char* scratch, ptrdiff_t steps, ptrdiff_t task, int is_first, void* services);
  Size tasks_;
  std::vector<Worker> workers_;
};

// For a kernel that is to stay on the calling thread.
inline const Pool kNoThreads = {1, nullptr};

}  // namespace funcrnn::in_time

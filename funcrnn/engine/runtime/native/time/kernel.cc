#include "kernel.h"

#include <utility>

namespace funcrnn::in_time {

Kernel::Kernel(const KernelCode& code, Arena& arena)
    : library_(load_library(code.words + 3, code.count - 3)),
      task_(reinterpret_cast<decltype(task_)>(library_->function("funcrnn_task"))),
      tasks_(code.words[0]) {
  for (Size i = 0; i < code.words[1]; ++i, arena.fence()) workers_.push_back({arena.take(code.words[2]), true});
}

void Kernel::run(const Pool& pool, void* const* buffers, Size steps) {
  auto run_task = [&](Size task, Size worker) {
    task_(buffers, workers_[worker].scratch, steps, task, std::exchange(workers_[worker].is_first, false), nullptr);
  };
  if (tasks_ == 1) return run_task(0, 0);
  parallel_for(pool, workers_.size(), tasks_, run_task);
}

}  // namespace funcrnn::in_time

#include "task.h"

namespace funcrnn {
namespace {

// An exception cannot pass through generated C, so it is kept until the call ends.
int call_routine(Services* services, int64_t routine, void* const* buffers, const int64_t* settings) {
  Task& task = *static_cast<Task*>(services);
  try {
    task.run.routines[routine](task, buffers, settings);
  } catch (...) {
    if (!task.run.has_failed.exchange(true)) task.run.failure = std::current_exception();
  }
  return task.run.has_failed.load(std::memory_order_relaxed);
}

void share_work(Services* services, int (*work)(const void*, ptrdiff_t), const void* frame, ptrdiff_t pieces) {
  static_cast<Task*>(services)->share(pieces, [=](Size piece) { work(frame, piece); });
}

}  // namespace

char* Run::take(Size bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  arena_.fence();
  return arena_.take(bytes);
}

Task::Task(Run& run) : Services{call_routine, share_work}, run(run) {}

char* Task::workspace(Size bytes) {
  if (bytes > workspace_bytes_) {
    workspace_ = run.take(bytes);
    workspace_bytes_ = bytes;
  }
  return workspace_;
}

}  // namespace funcrnn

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

}  // namespace

Task::Task(Run& run) : Services{call_routine}, run(run) {}

}  // namespace funcrnn

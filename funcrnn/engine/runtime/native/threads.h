// Shares work with threads borrowed from XLA's pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>

#include "kernels.h"

namespace funcrnn {

// XLA's pool is Eigen's, which promises little. A task may start at any later time, even after our call has returned.
// If the queue is full, it runs at once, inside `schedule`, on the calling thread. That thread may be one of the
// pool's.
struct Pool {
  Size threads;
  std::function<void(std::function<void()>)> schedule;
};

// While it lives, this thread treats subnormal numbers as zero, as XLA does. They are many times slower otherwise.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();

 private:
  uint64_t saved_;
};

// One leader, who calls `share`, and helpers that stand by between its calls, so that handing over a piece of work
// takes well under a microsecond. Three rules keep it from hanging, and from wasting a busy machine's time:
// - The leader waits only for a piece that has been started. It does the others itself.
// - No thread spins for long. The leader then sleeps. A helper returns to the pool, and is asked again when needed.
// - A helper that kept the leader waiting because it had lost its core is left out for a while.
class ThreadTeam {
 public:
  ThreadTeam(const Pool& pool, Size size);
  ~ThreadTeam();
  ThreadTeam(const ThreadTeam&) = delete;

  // Calls work(piece) for each piece below `pieces`, and waits. A piece goes to the same thread every time if it can.
  template <class F>
  void share(Size pieces, const F& work) {
    if (pieces == 1) return work(0);
    run({[](const void* f, Size piece) { (*static_cast<const F*>(f))(piece); }, &work, pieces, 0});
  }

 private:
  struct Job {
    void (*call)(const void* work, Size piece);
    const void* work;
    Size pieces, members;
  };
  class Mailbox;

  void run(Job job);
  void ask_for_helper(Size member);

  const Pool& pool_;
  Size size_;
  std::shared_ptr<Mailbox[]> mailboxes_;  // A helper that starts late still finds its own.
};

// Calls work(task, worker) for each task below `tasks`, and waits. The caller and whichever helpers arrive take the
// tasks in order. `worker` is below `threads`, and no two calls have the same one at the same time. `work` must not
// throw.
template <class F>
void parallel_for(const Pool& pool, Size threads, Size tasks, const F& work) {
  FlushSubnormals flush;
  const Size workers = std::min({threads, tasks, pool.threads});
  std::atomic<Size> next{0};
  auto take_tasks = [&](Size worker) {
    for (Size task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) work(task, worker);
  };
  workers > 1 ? ThreadTeam(pool, workers).share(workers, take_tasks) : take_tasks(0);
}

}  // namespace funcrnn

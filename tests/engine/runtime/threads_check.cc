// Runs the thread team on a pool that does one of the things that Eigen's may do. test_threads.py builds and runs it.
#include <time.h>

#include <cassert>
#include <chrono>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "threads.h"

using namespace funcrnn;
using namespace std::chrono_literals;
using Task = std::function<void()>;

namespace {

struct FakePool {
  explicit FakePool(std::string kind)
      : pool{4, [this, kind](Task task) {
               if (kind == "full") return task();
               std::lock_guard lock(mutex);
               if (kind == "late") return late.push_back(task);
               ++running;
               threads.emplace_back([this, task] { task(), --running; });
             }} {}

  ~FakePool() {
    for (Task& task : late) std::thread(task).join();
    for (std::thread& thread : threads) thread.join();
  }

  Pool pool;
  std::atomic<int> running{0};
  std::mutex mutex;
  std::vector<Task> late;
  std::vector<std::thread> threads;
};

template <class F>
void wait_for(F ready) {
  while (!ready()) std::this_thread::sleep_for(100us);
}

bool flushes_subnormals() {
  volatile float smallest_normal = 1.17549435e-38f, half = smallest_normal / 2;
  return half == 0;
}

void each_piece_runs_once(const Pool& pool) {
  ThreadTeam team(pool, 4);
  std::vector<int> counts(7);
  for (int round = 1; round <= 500; ++round) {
    team.share(counts.size(), [&](Size piece) {
      if (round % 50 == piece) std::this_thread::sleep_for(1ms);
      ++counts[piece];
    });
    assert(counts == std::vector<int>(7, round));
  }
}

void each_task_runs_once(const Pool& pool, Size threads, Size tasks) {
  std::vector<int> counts(tasks);
  std::vector<std::atomic<bool>> in_use(threads);
  parallel_for(pool, threads, tasks, [&](Size task, Size worker) {
    assert(!in_use.at(worker).exchange(true) && flushes_subnormals());
    std::this_thread::sleep_for(20us);
    ++counts.at(task);
    in_use[worker] = false;
  });
  assert(counts == std::vector<int>(tasks, 1) && !flushes_subnormals());
}

// The leader holds its own piece until a helper has begun the other, which then loses its core.
void nobody_spins_for_long(FakePool& fake) {
  ThreadTeam team(fake.pool, 2);
  wait_for([&] { return fake.running == 0; });  // An idle helper goes back to the pool.
  std::atomic<bool> begun{false};
  timespec before, after;
  team.share(2, [&](Size piece) {
    if (piece == 1) return begun = true, std::this_thread::sleep_for(200ms);
    wait_for([&] { return begun.load(); });
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before);
  });
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after);
  assert(after.tv_sec - before.tv_sec + 1e-9 * (after.tv_nsec - before.tv_nsec) < 0.02);
}

}  // namespace

int main(int, char** arguments) {
  FakePool fake(arguments[1]);
  each_piece_runs_once(fake.pool);
  for (Size threads : {1, 3, 9}) {
    for (Size tasks : {0, 1, 2, 100}) each_task_runs_once(fake.pool, threads, tasks);
  }
  if (arguments[1] == std::string("free")) nobody_spins_for_long(fake);
}

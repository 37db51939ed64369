#include "generated.h"

#include <cstring>
#include <optional>
#include <stdexcept>
#include <utility>

namespace funcrnn {
namespace {

// The words begin with these. Then come the routines' names, each ended by a zero, and then the library.
enum Header { kTasks, kWorkers, kMembers, kScratchBytes, kHasSetup, kRoutines, kNameWords, kHeaderWords };

constexpr ptrdiff_t kSetup = -1;  // The task that runs once, before the others.

}  // namespace

Generated::Generated(const int64_t* words, size_t count, Arena& arena) : run_(arena) {
  if (count < kHeaderWords || count - kHeaderWords < size_t(words[kNameWords])) throw std::runtime_error("it is empty");
  tasks_ = words[kTasks];
  members_ = words[kMembers];
  needs_setup_ = words[kHasSetup];
  const char* name = reinterpret_cast<const char*>(words + kHeaderWords);
  for (Size i = 0; i < words[kRoutines]; ++i, name += std::strlen(name) + 1)
    run_.routines.push_back(routine_named(name));

  const size_t skipped = kHeaderWords + words[kNameWords];
  library_ = load_library(words + skipped, count - skipped);
  function_ = reinterpret_cast<Function>(library_->function("funcrnn_task"));
  workers_.reserve(words[kWorkers]);
  for (Size i = 0; i < words[kWorkers]; ++i) workers_.push_back({Task(run_), run_.take(words[kScratchBytes]), true});
}

void Generated::run(const Pool& pool, void* const* buffers, Size steps) {
  FlushSubnormals flush;
  const Size workers = workers_.size(), threads = workers > 1 ? workers : members_;
  std::optional<ThreadTeam> team;
  if (threads > 1) team.emplace(pool, threads);
  Task& first = workers_[0].task;
  first.team = team ? &*team : nullptr;
  first.members = threads;
  if (std::exchange(needs_setup_, false)) function_(buffers, workers_[0].scratch, steps, kSetup, false, &first);

  std::atomic<Size> next{0};
  if (workers == 1) {
    take_tasks(workers_[0], next, buffers, steps);
  } else {
    std::vector<std::optional<ThreadTeam>> teams(members_ > 1 ? workers : 0);
    for (Size i = 0; i < workers; ++i) {
      workers_[i].task.team = members_ > 1 ? &teams[i].emplace(pool, members_) : nullptr;
      workers_[i].task.members = members_;
    }
    team->share(workers, [&](Size i) { take_tasks(workers_[i], next, buffers, steps); });
  }
  if (run_.has_failed) std::rethrow_exception(run_.failure);
}

// In order, so that the longest tasks, which come first, also start first.
void Generated::take_tasks(Worker& worker, std::atomic<Size>& next, void* const* buffers, Size steps) {
  for (Size task; !run_.has_failed && (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks_;)
    function_(buffers, worker.scratch, steps, task, std::exchange(worker.is_first, false), &worker.task);
}

}  // namespace funcrnn

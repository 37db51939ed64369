#include "threads.h"

#include <time.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace funcrnn {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("isb"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void relax() {}
#endif

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Waking a thread takes some tens of microseconds, so a shorter wait is better spent spinning.
constexpr Clock::duration kLeaderSpin = 100us, kHelperSpin = 10us, kHelperStandby = 300us;
constexpr Clock::duration kLostCore = 500us, kLongestRest = 20ms;

template <class Ready, class Pause>
bool poll(Clock::duration limit, Ready ready, Pause pause) {
  if (ready()) return true;
  for (const Clock::time_point end = Clock::now() + limit; Clock::now() < end;) {
    if (pause(), ready()) return true;
  }
  return false;
}

// Grows while this thread is off its core.
Clock::duration time_off_core() {
#ifdef _WIN32
  return {};  // Its clock for a thread ticks only every 15.6 ms.
#else
  timespec used;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return Clock::now().time_since_epoch() - std::chrono::seconds(used.tv_sec) - std::chrono::nanoseconds(used.tv_nsec);
#endif
}

}  // namespace

FlushSubnormals::FlushSubnormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushSubnormals::~FlushSubnormals() { set_float_mode(saved_); }

// Where one member finds its work. Only the thread that moves it from kOffered to kTaken reads the job.
class alignas(128) ThreadTeam::Mailbox {
 public:
  void offer(const Job& job) {
    job_ = job;
    state_.store(kOffered, std::memory_order_release);
  }

  void close() { state_.store(kClosed, std::memory_order_relaxed); }

  // Does the job, unless another thread has begun it. Says whether the leader fell asleep waiting.
  bool work_if_offered(Size member) {
    State expected = kOffered;
    if (state_.load(std::memory_order_relaxed) != kOffered) return false;
    if (!state_.compare_exchange_strong(expected, kTaken, std::memory_order_acquire)) return false;
    for (Size piece = member; piece < job_.pieces; piece += job_.members) job_.call(job_.work, piece);
    if (state_.exchange(kEmpty, std::memory_order_release) != kAwaited) return false;
    std::lock_guard lock(mutex_);
    done_.notify_one();
    return true;
  }

  // The leader never yields: that would give its core to another process for milliseconds.
  void wait_until_done() {
    auto is_done = [&] { return state_.load(std::memory_order_acquire) == kEmpty; };
    if (poll(kLeaderSpin, is_done, relax)) return;
    std::unique_lock lock(mutex_);
    State expected = kTaken;
    state_.compare_exchange_strong(expected, kAwaited, std::memory_order_relaxed);
    done_.wait(lock, is_done);
  }

  // Whoever gets true must see to it that `serve` or `release` is called.
  bool reserve() {
    const Clock::time_point free_from = free_from_.load(std::memory_order_relaxed);
    if (free_from == kReserved || Clock::now() < free_from) return false;
    return free_from_.exchange(kReserved) != kReserved;
  }

  void release(Clock::duration rest) { free_from_.store(Clock::now() + rest); }

  void serve(Size member) {
    FlushSubnormals flush;
    for (Clock::duration before = time_off_core(); wait_for_offer();) {
      if (!work_if_offered(member)) continue;
      const Clock::duration lost = time_off_core() - before;
      if (lost > kLostCore) return release(std::min(4 * lost, kLongestRest));
      before += lost;
    }
    release(0s);
  }

 private:
  enum State { kEmpty, kOffered, kTaken, kAwaited, kClosed };
  static constexpr Clock::time_point kReserved = Clock::time_point::max();

  // An idle helper soon yields, since the thread that it waits for may need this very core.
  bool wait_for_offer() {
    State seen;
    auto has_news = [&] { return (seen = state_.load(std::memory_order_relaxed)) == kOffered || seen == kClosed; };
    if (!poll(kHelperSpin, has_news, relax)) poll(kHelperStandby, has_news, std::this_thread::yield);
    return seen == kOffered;
  }

  std::atomic<State> state_{kEmpty};
  Job job_;
  alignas(128) std::atomic<Clock::time_point> free_from_{Clock::time_point()};  // When a helper may be asked for.
  std::mutex mutex_;
  std::condition_variable done_;
};

ThreadTeam::ThreadTeam(const Pool& pool, Size size)
    : pool_(pool), size_(std::clamp<Size>(pool.threads, 1, size)), mailboxes_(new Mailbox[size_]) {
  for (Size member = 1; member < size_; ++member) ask_for_helper(member);
}

ThreadTeam::~ThreadTeam() {
  for (Size member = 0; member < size_; ++member) mailboxes_[member].close();
}

void ThreadTeam::ask_for_helper(Size member) try {
  if (!mailboxes_[member].reserve()) return;
  pool_.schedule([mailboxes = mailboxes_, member, asker = std::this_thread::get_id()] {
    // On the asker's own thread, either the pool is full or the call is over.
    std::this_thread::get_id() == asker ? mailboxes[member].release(kLongestRest) : mailboxes[member].serve(member);
  });
} catch (const std::bad_alloc&) {  // The leader does this member's work.
}

void ThreadTeam::run(Job job) {
  job.members = size_;
  const Size busy = std::min(job.members, job.pieces);
  for (Size member = busy - 1; member >= 0; --member) mailboxes_[member].offer(job);
  for (Size member = 1; member < busy; ++member) ask_for_helper(member);
  for (Size member = 0; member < busy; ++member) mailboxes_[member].work_if_offered(member);
  for (Size member = 1; member < busy; ++member) mailboxes_[member].wait_until_done();
}

}  // namespace funcrnn

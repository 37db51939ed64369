#include "crew.h"

#include <algorithm>
#include <atomic>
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

// Spins at first, and then lets other threads have the core: the one that it waits for may need it.
template <class F>
void wait_until(Size spins, F ready) {
  for (Size tries = 0; !ready(); ++tries) tries < spins ? relax() : std::this_thread::yield();
}

// A thread that yields to another process loses its core for milliseconds. An idle helper can afford that.
constexpr Size kSpinsOfHelper = 1 << 9, kSpinsOfLeader = 1 << 14;

}  // namespace

FlushSubnormals::FlushSubnormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushSubnormals::~FlushSubnormals() { set_float_mode(saved_); }

// Where one member of the crew finds its work. Only the thread that moves it from kOffered to kTaken reads the job.
struct alignas(128) Crew::Desk {
  enum State { kEmpty, kOffered, kTaken, kClosed };
  std::atomic<State> state{kEmpty};
  Job job;

  void work_if_offered(Size member, Size members) {
    State expected = kOffered;
    if (state.load(std::memory_order_relaxed) != kOffered) return;
    if (!state.compare_exchange_strong(expected, kTaken, std::memory_order_acquire)) return;
    for (Size piece = member; piece < job.pieces; piece += members) job.call(job.work, piece);
    state.store(kEmpty, std::memory_order_release);
  }

  void serve(Size member, Size members) {
    FlushSubnormals flush;
    for (State seen = kEmpty; seen != kClosed;) {
      wait_until(kSpinsOfHelper,
                 [&] { return (seen = state.load(std::memory_order_relaxed)) == kOffered || seen == kClosed; });
      work_if_offered(member, members);
    }
  }
};

Crew::Crew(const Pool& pool, Size size) : size_(std::clamp<Size>(pool.threads, 1, size)), desks_(new Desk[size_ + 1]) {
  for (Size member = 1; member < size_; ++member) {
    pool.schedule([desks = desks_, member, members = size_] { desks[member].serve(member, members); });
  }
}

void Crew::dismiss() {
  for (Size member = 0; member <= size_; ++member) desks_[member].state.store(Desk::kClosed, std::memory_order_relaxed);
}

void Crew::join_as_guest() {
  if (size_ == 1 && !has_guest_.exchange(true)) desks_[1].serve(1, 2);
}

void Crew::run(const Job& job) {
  Size members = size_ + has_guest(), busy = std::min(members, job.pieces);
  for (Size member = busy - 1; member >= 0; --member) {
    desks_[member].job = job;
    desks_[member].state.store(Desk::kOffered, std::memory_order_release);
  }
  for (Size member = 0; member < busy; ++member) desks_[member].work_if_offered(member, members);
  for (Size member = 1; member < busy; ++member) {
    wait_until(kSpinsOfLeader, [&] { return desks_[member].state.load(std::memory_order_acquire) == Desk::kEmpty; });
  }
}

}  // namespace funcrnn

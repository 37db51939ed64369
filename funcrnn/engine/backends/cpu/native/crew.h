// Shares work with threads borrowed from XLA's pool.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "kernels.h"

namespace funcrnn {

struct Pool {
  Size threads;
  std::function<void(std::function<void()>)> schedule;
};

// Helpers stand by from the crew's creation to its end, so that handing over a piece of work takes well under a
// microsecond. The pool may be busy, and its thread may be the caller's own, so nobody waits for a helper to arrive:
// the caller does every piece that has not been started.
class Crew {
 public:
  Crew(const Pool& pool, Size size);
  ~Crew() { dismiss(); }
  Crew(const Crew&) = delete;

  void dismiss();

  // A thread with nothing left to do may become the second member of a crew of one. It returns when that is dismissed.
  void join_as_guest();
  bool has_guest() const { return has_guest_.load(std::memory_order_relaxed); }

  // Calls work(piece) for each piece below `pieces`, and waits. A piece goes to the same thread every time if it can.
  template <class F>
  void share(Size pieces, const F& work) {
    if (pieces == 1) return work(0);
    run({[](const void* f, Size piece) { (*static_cast<const F*>(f))(piece); }, &work, pieces});
  }

 private:
  struct Job {
    void (*call)(const void* work, Size piece);
    const void* work;
    Size pieces;
  };
  struct Desk;

  void run(const Job& job);

  Size size_;
  std::shared_ptr<Desk[]> desks_;
  std::atomic<bool> has_guest_{false};
};

// While it lives, this thread treats subnormal numbers as zero, as XLA does. They are many times slower otherwise.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();

 private:
  uint64_t saved_;
};

}  // namespace funcrnn

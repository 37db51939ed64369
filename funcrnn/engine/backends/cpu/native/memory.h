// Scratch memory, which lives for one call.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "kernels.h"

namespace funcrnn {

constexpr Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return divide_up(a, b) * b; }

// Asks for large pages under a large buffer: a fresh one otherwise faults every 4 KB, which can cost more than the
// loop.
void prefer_large_pages(char* data, Size bytes);

// glibc gives freed memory back to the system once that exceeds twice the largest block that it has seen freed. A
// training step frees more, in several blocks, and so would fault all its pages in again each time, at up to half its
// running time. This frees one block as large as all of them, which it never touches. It changes no setting.
void expect_to_reuse(Size bytes);

// Hands out uninitialised memory on cache lines of its own, and frees it all at the end. Not for use by two threads.
class Arena {
 public:
  char* take(Size bytes);

  // Comes between memory that different threads write. A prefetcher runs on to the end of a page, and takes lines that
  // the other core must then fetch back.
  void fence();

  Size taken() const { return taken_; }

  template <class T>
  T* take_array(Size count) {
    return reinterpret_cast<T*>(take(count * sizeof(T)));
  }

 private:
  struct Free {
    void operator()(char* chunk) const { std::free(chunk); }
  };

  std::vector<std::unique_ptr<char, Free>> chunks_;
  char* next_ = nullptr;
  Size left_ = 0, taken_ = 0;
};

}  // namespace funcrnn

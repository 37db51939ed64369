// Scratch memory for one call.
#pragma once

#include <memory>
#include <vector>

#include "kernels.h"

namespace funcrnn {

constexpr Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return divide_up(a, b) * b; }

// Asks for large pages under a large buffer: a fresh one otherwise faults every 4 KB, which can cost more than the
// loop.
void prefer_large_pages(char* data, Size bytes);

// Uninitialised memory that starts on a cache line, and has large pages if it is large.
struct Chunk {
  explicit Chunk(Size bytes);

  Size bytes;
  std::unique_ptr<char[]> memory;
  char* start;
};

// Hands out uninitialised memory on cache lines of its own, until its end. Not for use by two threads.
// Fresh pages cost a fault each, so an arena leaves one chunk, large enough for all that it took, to the next.
class Arena {
 public:
  Arena();
  ~Arena();

  char* take(Size bytes);

  // Comes between memory that different threads write. It leaves a gap, which is never touched.
  void fence();

  template <class T>
  T* take_array(Size count) {
    return reinterpret_cast<T*>(take(count * sizeof(T)));
  }

 private:
  void take_from(std::unique_ptr<Chunk> chunk);

  std::vector<std::unique_ptr<Chunk>> chunks_;
  char* next_ = nullptr;
  Size left_ = 0, taken_ = 0;
};

}  // namespace funcrnn

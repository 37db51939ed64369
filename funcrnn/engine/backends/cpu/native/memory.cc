#include "memory.h"

#include <algorithm>
#include <atomic>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace funcrnn {
namespace {

constexpr Size kLine = 64, kPage = Size{4} << 10,
               kWorthAdvising = Size{512} << 10;  // Neighbours add up to a large page.

// AddressSanitizer can only guard separate allocations.
#ifdef FUNCRNN_SANITIZE
constexpr Size kSmallestChunk = 0, kLargestSharedChunk = 0;
#else
constexpr Size kSmallestChunk = Size{24} << 10, kLargestSharedChunk = Size{4} << 20;
#endif

char* aligned(char* address, Size alignment) {
  return address + (-reinterpret_cast<uintptr_t>(address) & (alignment - 1));
}

}  // namespace

void prefer_large_pages([[maybe_unused]] char* data, [[maybe_unused]] Size bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kWorthAdvising) return;
  char* first = aligned(data - kPage + 1, kPage);  // Outwards, or a gap between neighbours would spoil a large page.
  madvise(first, data + bytes - first, MADV_HUGEPAGE);
#endif
}

void expect_to_reuse([[maybe_unused]] Size bytes) {
#ifdef __GLIBC__
  constexpr Size kLargestThatCounts = Size{31} << 20;
  static std::atomic<Size> largest{Size{128} << 10};
  if (bytes <= largest || largest == kLargestThatCounts) return;
  largest = std::min(2 * bytes, kLargestThatCounts);
  void* volatile block = std::malloc(largest);
  std::free(block);
#endif
}

void Arena::fence() {
  Size skipped = std::min<Size>(left_, aligned(next_, kPage) - next_);
  next_ += skipped;
  left_ -= skipped;
}

char* Arena::take(Size bytes) {
  bytes = round_up(bytes, kLine);
  if (bytes > left_ || !next_) {
    left_ = std::max(bytes, std::clamp(taken_, kSmallestChunk, kLargestSharedChunk));
    chunks_.emplace_back();
    chunks_.back().reset(static_cast<char*>(std::malloc(left_ + kLine)));
    if (!chunks_.back()) throw std::bad_alloc();
    next_ = aligned(chunks_.back().get(), kLine);
    prefer_large_pages(next_, left_);
  }
  taken_ += bytes;
  left_ -= bytes;
  next_ += bytes;
  return next_ - bytes;
}

}  // namespace funcrnn

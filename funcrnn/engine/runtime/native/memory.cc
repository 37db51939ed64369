#include "memory.h"

#include <algorithm>
#include <atomic>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace funcrnn {
namespace {

constexpr Size kLine = 64, kPage = Size{4} << 10, kLargePage = Size{2} << 20;
// A core fetches ahead past the end of its own arrays, and would take lines away from the core whose arrays follow.
// With no gap, two threads took up to 60% longer on an LSTM of 64 units; with 8 KB 3%, and with this no longer.
constexpr Size kPrefetchersReach = Size{32} << 10;
constexpr Size kWorthAdvising = Size{512} << 10;  // Neighbours add up to a large page.

// AddressSanitizer can only guard separate allocations.
#ifdef FUNCRNN_SANITIZE
constexpr Size kSmallestChunk = 0, kLargestSharedChunk = 0, kLargestLeftOver = 0;
#else
constexpr Size kSmallestChunk = Size{24} << 10, kLargestSharedChunk = Size{4} << 20, kLargestLeftOver = Size{64} << 20;
#endif

std::atomic<Chunk*> left_over{nullptr};

char* aligned(char* address, Size alignment) {
  return address + (-reinterpret_cast<uintptr_t>(address) & (alignment - 1));
}

}  // namespace

void prefer_large_pages([[maybe_unused]] char* data, [[maybe_unused]] Size bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kWorthAdvising) return;
  // Outwards, or the large pages that it shares with its neighbours would be made of small ones.
  char* first = aligned(data - kLargePage + 1, kLargePage);
  madvise(first, aligned(data + bytes, kLargePage) - first, MADV_HUGEPAGE);
#endif
}

Chunk::Chunk(Size bytes) : bytes(bytes), memory(new char[bytes + kLine]), start(aligned(memory.get(), kLine)) {
  prefer_large_pages(start, bytes);
}

Arena::Arena() {
  if (Chunk* chunk = left_over.exchange(nullptr)) take_from(std::unique_ptr<Chunk>(chunk));
}

Arena::~Arena() {
  if (chunks_.empty()) return;
  std::unique_ptr<Chunk> kept = std::move(chunks_[0]);
  try {
    if (chunks_.size() > 1 && taken_ < kLargestLeftOver) kept = std::make_unique<Chunk>(taken_ + taken_ / 8 + kPage);
  } catch (const std::bad_alloc&) {  // The smaller one will do.
  }
  if (kept->bytes < 2 * kLargestLeftOver) delete left_over.exchange(kept.release());
}

void Arena::take_from(std::unique_ptr<Chunk> chunk) {
  next_ = chunk->start;
  left_ = chunk->bytes;
  chunks_.push_back(std::move(chunk));
}

void Arena::fence() {
  if (taken_ == 0) return;
  const Size wanted = aligned(next_, kPage) - next_ + kPrefetchersReach, skipped = std::min(left_, wanted);
  taken_ += wanted;
  next_ += skipped;
  left_ -= skipped;
}

char* Arena::take(Size bytes) {
  bytes = round_up(bytes, kLine);
  if (bytes > left_ || !next_)
    take_from(std::make_unique<Chunk>(std::max(bytes, std::clamp(taken_, kSmallestChunk, kLargestSharedChunk))));
  taken_ += bytes;
  left_ -= bytes;
  next_ += bytes;
  return next_ - bytes;
}

}  // namespace funcrnn

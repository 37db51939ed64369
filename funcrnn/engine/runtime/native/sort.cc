// A stable radix sort, for rows that are too long to sort by comparing every pair.
#include <cstdint>
#include <utility>
#include <vector>

#include "routines.h"

namespace funcrnn {
namespace {

constexpr int kDigits = 4, kValues = 256;

// Sorts by the upper half of each item, a byte at a time from the lowest. `spare` is as long.
void sort_by_upper_half(std::vector<uint64_t>& items, std::vector<uint64_t>& spare) {
  const auto digit_of = [](uint64_t item, int digit) { return static_cast<uint8_t>(item >> (32 + 8 * digit)); };
  uint32_t counts[kDigits][kValues] = {};
  for (const uint64_t item : items) {
    for (int digit = 0; digit < kDigits; ++digit) ++counts[digit][digit_of(item, digit)];
  }
  for (int digit = 0; digit < kDigits; ++digit) {
    uint32_t* places = counts[digit];
    if (places[digit_of(items[0], digit)] == items.size()) continue;  // All are alike in this digit.
    for (uint32_t value = 0, total = 0; value < kValues; ++value) total += std::exchange(places[value], total);
    for (const uint64_t item : items) spare[places[digit_of(item, digit)]++] = item;
    items.swap(spare);
  }
}

// From keys of uint32[rows][words][length], with the most significant word first, to int32[rows][length]: where each
// element of the sorted row comes from.
void sorted_order(Task&, void* const* buffers, const int64_t* settings) {
  const int64_t rows = settings[0], words = settings[1], length = settings[2];
  std::vector<uint64_t> items(length), spare(length);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < length; ++i) items[i] = i;
    for (int64_t word = words - 1; word >= 0; --word) {
      const uint32_t* keys = static_cast<const uint32_t*>(buffers[0]) + (row * words + word) * length;
      for (uint64_t& item : items) {
        const uint32_t source = static_cast<uint32_t>(item);
        item = uint64_t{keys[source]} << 32 | source;
      }
      sort_by_upper_half(items, spare);
    }
    int32_t* order = static_cast<int32_t*>(buffers[1]) + row * length;
    for (int64_t i = 0; i < length; ++i) order[i] = static_cast<int32_t>(items[i]);
  }
}

const RegisteredRoutine kSortedOrder("sorted_order", sorted_order);

}  // namespace
}  // namespace funcrnn

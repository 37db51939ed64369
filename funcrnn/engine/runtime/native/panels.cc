#include "panels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <mutex>

namespace funcrnn {

using Fingerprint = std::array<uint64_t, 2>;

struct KeptPanels {
  uint64_t sample;
  Fingerprint fingerprint;
  Chunk chunk;
};

namespace {

// Smaller matrices are packed in a few microseconds.
constexpr Size kFewestBytes = 128 << 10, kMostKeptBytes = 128 << 20;
// A training step may use its weights a few times, and then never again.
constexpr Size kSightingsToKeep = 4;
constexpr Size kSamples = 16, kMostEntries = 64;

// A bijection in which every bit moves every other (the finaliser of SplitMix64).
uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

Size bytes_of(const Array& matrix) { return matrix.shape[0] * matrix.shape[1] * size_of(matrix.type); }

uint64_t sample_of(const Instruction& product, Size layout) {
  uint64_t sample = mixed(reinterpret_cast<uintptr_t>(product.format));
  auto add = [&](uint64_t word) { sample = mixed(sample + word); };
  for (Size word : {layout, product.width}) add(word);
  for (const Matrix& matrix : product.matrices) {
    add(2 * matrix.depth() + matrix.transposed);
    for (Size i = 0, bytes = bytes_of(*matrix.array); i < kSamples && bytes >= 8; ++i) {
      uint64_t word;
      std::memcpy(&word, matrix.array->data + mixed(i) % (bytes - 7), 8);
      add(word);
    }
  }
  return sample;
}

const uint32_t* hash_key() {
  alignas(kPanelBytes) static const auto key = [] {
    std::array<uint32_t, (kHashedBytes + kPanelBytes) / 4> words;
    for (size_t i = 0; i < words.size(); ++i) words[i] = mixed(i + 1);
    return words;
  }();
  return key.data();
}

// A sum over blocks, so that it does not matter how the threads share them.
Fingerprint fingerprint_of(const Plan& plan, const Instruction& product, ThreadTeam& team) {
  std::atomic<uint64_t> totals[2] = {0, 0};
  const Size pieces = plan.tuning.threads();
  team.share(pieces, [&](Size piece) {
    Fingerprint own = {};
    Size first_block = 0;
    for (const Matrix& matrix : product.matrices) {
      const Size bytes = bytes_of(*matrix.array), blocks = divide_up(bytes, kHashedBytes);
      for (Size block = blocks * piece / pieces; block < blocks * (piece + 1) / pieces; ++block) {
        const Size start = block * kHashedBytes;
        Fingerprint hash;
        plan.kernels->hash({matrix.array->data + start, std::min(kHashedBytes, bytes - start)}, hash_key(),
                           hash.data());
        for (int i = 0; i < 2; ++i) own[i] += mixed(hash[i] + mixed(first_block + block));
      }
      first_block += blocks;
    }
    for (int i = 0; i < 2; ++i) totals[i] += own[i];
  });
  return {totals[0], totals[1]};
}

// The weights that were seen last, the latest first.
class Sightings {
 public:
  struct Entry {
    uint64_t sample;
    Size count;
    std::shared_ptr<KeptPanels> kept;
    Size requests = 0;  // For room, since it was last seen.
  };

  Entry see(uint64_t sample) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Entry& entry = to_front(sample);
    ++entry.count;
    return entry;
  }

  // Only weights that are long out of use give up their room, or those that take turns would drive each other out.
  bool has_room(Size bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Entry& entry : entries_) {
      if (++entry.requests > kMostEntries) entry.kept = nullptr;
      bytes += entry.kept ? entry.kept->chunk.bytes : 0;
    }
    return bytes <= kMostKeptBytes;
  }

  void set(uint64_t sample, std::shared_ptr<KeptPanels> kept) {
    const std::lock_guard<std::mutex> lock(mutex_);
    to_front(sample) = {sample, 0, std::move(kept)};
  }

 private:
  Entry& to_front(uint64_t sample) {
    auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& e) { return e.sample == sample; });
    found == entries_.end() ? entries_.push_front({sample, 0, nullptr})
                            : entries_.splice(entries_.begin(), entries_, found);
    if (entries_.size() > kMostEntries) entries_.pop_back();
    entries_.front().requests = 0;
    return entries_.front();
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
};

Sightings& sightings = *new Sightings;  // Never destroyed: a call may still be running when the process exits.
std::atomic<Size> reuses{0};

}  // namespace

Panels::Panels(const Plan& plan, const Instruction& product, Size layout, Size bytes, ThreadTeam& team, Arena& arena) {
  if (bytes >= kFewestBytes && bytes <= kMostKeptBytes) {
    const uint64_t sample = sample_of(product, layout);
    const Sightings::Entry seen = sightings.see(sample);
    if (seen.kept) {
      packed_ = seen.kept->chunk.bytes == bytes && seen.kept->fingerprint == fingerprint_of(plan, product, team);
      packed_ ? void(kept_ = seen.kept) : sightings.set(sample, nullptr);
      reuses += packed_;
    } else if (seen.count >= kSightingsToKeep && sightings.has_room(bytes)) {
      kept_ = std::make_shared<KeptPanels>(KeptPanels{sample, fingerprint_of(plan, product, team), Chunk(bytes)});
    }
  }
  data_ = kept_ ? kept_->chunk.start : arena.take(bytes);
}

void Panels::mark_packed() {
  if (kept_ && !packed_) sightings.set(kept_->sample, kept_);
  packed_ = true;
}

Size Panels::times_reused() { return reuses; }

}  // namespace funcrnn

// Keeps a bounded number of libraries loaded. library.cc loads each.
#include "loader.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace funcrnn {
namespace {

// A library takes four or five of the 65,530 mappings that Linux allows a process. Every call brings its library's
// bytes, so one that was unloaded too soon only has to be loaded again.
constexpr size_t kMostLoaded = 512;
constexpr size_t kHeaderWords = 3;

using Digest = std::pair<uint64_t, uint64_t>;

class RecentLibraries {
 public:
  std::shared_ptr<const Library> find(Digest digest) {
    std::lock_guard lock(mutex_);
    const auto found = entries_.find(digest);
    if (found == entries_.end()) return nullptr;
    found->second.last_use = ++clock_;
    return found->second.library;
  }

  void add(Digest digest, std::shared_ptr<const Library> library) {
    std::shared_ptr<const Library> oldest;  // It is unloaded after the lock is released.
    std::lock_guard lock(mutex_);
    entries_.try_emplace(digest, Entry{std::move(library), ++clock_});
    if (entries_.size() <= kMostLoaded) return;
    auto is_older = [](const auto& a, const auto& b) { return a.second.last_use < b.second.last_use; };
    const auto place = std::min_element(entries_.begin(), entries_.end(), is_older);
    oldest = std::move(place->second.library);
    entries_.erase(place);
  }

 private:
  struct Entry {
    std::shared_ptr<const Library> library;
    uint64_t last_use;
  };

  std::mutex mutex_;
  std::map<Digest, Entry> entries_;
  uint64_t clock_ = 0;
};

}  // namespace

std::shared_ptr<const Library> load_library(const int64_t* words, size_t count) {
  static RecentLibraries& recent = *new RecentLibraries;  // Never destroyed: a loop may be running at exit.
  if (count <= kHeaderWords || uint64_t(words[2]) > (count - kHeaderWords) * sizeof *words) {
    throw std::runtime_error("it is empty or cut short");
  }
  const Digest digest(words[0], words[1]);
  if (auto library = recent.find(digest)) return library;

  char name[33];
  std::snprintf(name, sizeof name, "%016" PRIx64 "%016" PRIx64, digest.first, digest.second);
  const std::string_view bytes(reinterpret_cast<const char*>(words + kHeaderWords), words[2]);
  auto library = std::make_shared<const Library>(name, bytes);
  recent.add(digest, library);
  return library;
}

}  // namespace funcrnn

// What ../loader.py calls. A function that fails returns null, and writes why into `error`.
using Held = std::shared_ptr<const funcrnn::Library>;

FUNCRNN_EXPORT Held* funcrnn_hold_library(const int64_t* words, size_t count, char* error, size_t room) try {
  return new Held(funcrnn::load_library(words, count));
} catch (const std::exception& failure) {
  std::snprintf(error, room, "%s", failure.what());
  return nullptr;
}

FUNCRNN_EXPORT void* funcrnn_library_function(Held* library, const char* name, char* error, size_t room) try {
  return (*library)->function(name);
} catch (const std::exception& failure) {
  std::snprintf(error, room, "%s", failure.what());
  return nullptr;
}

FUNCRNN_EXPORT void funcrnn_release_library(Held* library) { delete library; }

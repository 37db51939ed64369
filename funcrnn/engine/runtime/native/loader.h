// Loads generated code. Its bytes travel inside XLA's program, so a program from a file or a cache needs nothing else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

// Marks what Python looks up by name.
#ifdef _WIN32
#define FUNCRNN_EXPORT extern "C" __declspec(dllexport)
#else
#define FUNCRNN_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace funcrnn {

// A shared library that is in memory for as long as this object lives.
class Library {
 public:
  // Throws std::runtime_error. `name` is the same whenever the bytes are, and differs otherwise.
  Library(const char* name, std::string_view bytes);
  ~Library();
  Library(const Library&) = delete;

  // Throws std::runtime_error if there is none of this name.
  void* function(const char* name) const;

 private:
  void* handle_;
};

// `words` holds a digest of the library, its size, and then its bytes. Those that were used last stay loaded, and so
// does any that a caller still holds. Throws std::runtime_error.
std::shared_ptr<const Library> load_library(const int64_t* words, size_t count);

}  // namespace funcrnn

// Runs the code that ../../c generates. The compiled library travels inside XLA's program, so a program that was loaded
// from a file or a cache needs nothing else.
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "memory.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace funcrnn {
namespace {

using Task = void (*)(void* const* buffers, char* scratch, ptrdiff_t steps, ptrdiff_t task, int is_first);
constexpr size_t kDigestWords = 2;

// A file that exists only while it is being loaded.
class PassingFile {
 public:
  explicit PassingFile(size_t number) {
#ifdef __linux__
    descriptor_ = memfd_create("funcrnn", MFD_CLOEXEC);  // Folders for temporary files often forbid running them.
    // dlopen knows a library by its path, and descriptors are reused, so each is given a spelling of its own.
    for (path_ = "/proc/self/fd/"; number; number /= 2) path_ += number % 2 ? "./" : "/";
    path_ += std::to_string(descriptor_);
#else
    path_ = std::filesystem::temp_directory_path() / ("funcrnn-" + std::to_string(number) + "-XXXXXX");
    descriptor_ = mkstemp(path_.data());
#endif
    if (descriptor_ < 0) throw std::runtime_error(std::strerror(errno));
  }

  ~PassingFile() {
#ifndef __linux__
    unlink(path_.c_str());
#endif
    close(descriptor_);
  }

  void* load(const char* bytes, size_t size) const {
    for (ssize_t written; size; bytes += written, size -= written) {
      if ((written = write(descriptor_, bytes, size)) < 0) throw std::runtime_error(std::strerror(errno));
    }
    return dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  }

 private:
  int descriptor_;
  std::string path_;
};

// `words` is a digest of the library, and then the library. It stays loaded for the life of the process.
Task task_in(const int64_t* words, size_t count) {
  static std::mutex mutex;
  static std::map<std::pair<int64_t, int64_t>, Task> loaded;
  static size_t attempts = 0;
  if (count <= kDigestWords) throw std::runtime_error("it is empty");
  std::lock_guard<std::mutex> lock(mutex);
  Task& task = loaded[{words[0], words[1]}];
  if (task) return task;
  const char* bytes = reinterpret_cast<const char*>(words + kDigestWords);
  void* library = PassingFile(++attempts).load(bytes, (count - kDigestWords) * sizeof *words);
  if (library) task = reinterpret_cast<Task>(dlsym(library, "funcrnn_task"));
  if (!task) throw std::runtime_error(dlerror());
  return task;
}

ffi::Error handle(ffi::ThreadPool threads, ffi::Span<const int64_t> library, int64_t steps, int64_t tasks,
                  int64_t workers, int64_t scratch_bytes, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results) try {
  const Task run = task_in(library.begin(), library.size());
  std::vector<void*> buffers;
  for (size_t i = 0; i < arguments.size(); ++i) buffers.push_back(arguments.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    buffers.push_back(result.untyped_data());
    prefer_large_pages(static_cast<char*>(buffers.back()), result.size_bytes());
  }
  struct Worker {
    char* scratch;
    bool is_first;
  };
  Arena arena;
  std::vector<Worker> team;
  for (int64_t i = 0; i < workers; ++i, arena.fence()) team.push_back({arena.take(scratch_bytes), true});
  Pool pool = {threads.num_threads(), [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
  parallel_for(pool, workers, tasks, [&](Size task, Size worker) {
    run(buffers.data(), team[worker].scratch, steps, task, std::exchange(team[worker].is_first, false));
  });
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "funcrnn's compiled loop has run out of memory");
} catch (const std::runtime_error& error) {
  return ffi::Error::Internal(std::string("funcrnn's compiled loop does not load: ") + error.what());
}

}  // namespace
}  // namespace funcrnn

#define FUNCRNN_EXPORT extern "C" __attribute__((visibility("default")))

FUNCRNN_EXPORT XLA_FFI_Error* funcrnn_generated_loop(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(funcrnn_generated_loop, funcrnn::handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<ffi::Span<const int64_t>>("library")
                                  .Attr<int64_t>("steps")
                                  .Attr<int64_t>("tasks")
                                  .Attr<int64_t>("workers")
                                  .Attr<int64_t>("scratch_bytes")
                                  .RemainingArgs()
                                  .RemainingRets());

// Why the library does not load, or null if it does.
FUNCRNN_EXPORT const char* funcrnn_load_generated(const int64_t* words, size_t count) try {
  funcrnn::task_in(words, count);
  return nullptr;
} catch (const std::exception& error) {
  static thread_local std::string message;
  return (message = error.what()).c_str();
}

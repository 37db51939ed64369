// Runs the code that ../../c generates. The compiled library travels inside XLA's program, so a program that was loaded
// from a file or a cache needs nothing else.
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "loader.h"
#include "memory.h"
#include "task.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace funcrnn {
namespace {

using TaskFunction = void (*)(void* const* buffers, char* scratch, ptrdiff_t steps, ptrdiff_t task, int is_first,
                              Services* services);

// Each name is followed by a space.
std::vector<Routine> routines_in(ffi::Span<const uint8_t> text) {
  std::vector<Routine> routines;
  std::string name;
  for (const uint8_t letter : text) {
    if (letter != ' ') {
      name += letter;
    } else if (!name.empty()) {
      routines.push_back(routine_named(std::exchange(name, "")));
    }
  }
  return routines;
}

ffi::Error handle(ffi::ThreadPool threads, ffi::Context context, ffi::Span<const int64_t> library, int64_t steps, int64_t tasks,
                  int64_t workers, int64_t scratch_bytes, ffi::Span<const uint8_t> routines,
                  ffi::RemainingArgs arguments, ffi::RemainingRets results) try {
  const std::shared_ptr<const Library> loaded = load_library(library.begin(), library.size());
  const auto run = reinterpret_cast<TaskFunction>(loaded->function("funcrnn_task"));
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
  Run shared;
  shared.xla_api = context.api();
  shared.xla_context = context.ctx();
  shared.routines = routines_in(routines);
  parallel_for(pool, workers, tasks, [&](Size number, Size worker) {
    if (shared.has_failed) return;
    Task task(shared);
    run(buffers.data(), team[worker].scratch, steps, number, std::exchange(team[worker].is_first, false), &task);
  });
  if (shared.has_failed) std::rethrow_exception(shared.failure);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "funcrnn's compiled loop has run out of memory");
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("funcrnn's compiled loop failed: ") + error.what());
}

}  // namespace
}  // namespace funcrnn

FUNCRNN_EXPORT XLA_FFI_Error* funcrnn_generated_loop(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(funcrnn_generated_loop, funcrnn::handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Ctx<ffi::Context>()
                                  .Attr<ffi::Span<const int64_t>>("library")
                                  .Attr<int64_t>("steps")
                                  .Attr<int64_t>("tasks")
                                  .Attr<int64_t>("workers")
                                  .Attr<int64_t>("scratch_bytes")
                                  .Attr<ffi::Span<const uint8_t>>("routines")
                                  .RemainingArgs()
                                  .RemainingRets());

// The library's boundary: XLA's handlers, and the names that ../kernels.py reads.
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

#include "generated.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace funcrnn {
namespace {

using Words = ffi::Span<const int64_t>;

// Calls work(pool, buffers), with the arguments and then the results, and turns what that throws into XLA's error.
template <class F>
ffi::Error handled(ffi::ThreadPool& threads, ffi::RemainingArgs arguments, ffi::RemainingRets results, F work) try {
  std::vector<void*> buffers;
  buffers.reserve(arguments.size() + results.size());
  for (size_t i = 0; i < arguments.size(); ++i) buffers.push_back(arguments.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    buffers.push_back(result.untyped_data());
    prefer_large_pages(static_cast<char*>(buffers.back()), result.size_bytes());
  }
  const Pool pool = {threads.num_threads(), [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
  work(pool, buffers.data());
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "funcrnn's compiled loop has run out of memory");
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("funcrnn's compiled loop failed: ") + error.what());
}

ffi::Error run_loop(ffi::Context context, ffi::ThreadPool threads, Words loop, int64_t steps,
                    ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return handled(threads, arguments, results, [&](const Pool& pool, void* const* buffers) {
    Arena arena;
    Generated generated(loop.begin(), loop.size(), arena);
    generated.shared().xla_api = context.api();
    generated.shared().xla_context = context.ctx();
    generated.run(pool, buffers, steps);
  });
}

// One routine by itself, with a team of `members`. Its name is text that ends with a zero.
ffi::Error run_routine(ffi::ThreadPool threads, Words name, Words settings, int64_t members,
                       ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return handled(threads, arguments, results, [&](const Pool& pool, void* const* buffers) {
    FlushSubnormals flush;
    std::optional<ThreadTeam> team;
    Arena arena;
    Run run(arena);
    Task task(run);
    task.team = members > 1 ? &team.emplace(pool, members) : nullptr;
    task.members = members;
    routine_named(reinterpret_cast<const char*>(name.begin()))(task, buffers, settings.begin());
  });
}

}  // namespace
}  // namespace funcrnn

FUNCRNN_EXPORT XLA_FFI_Error* funcrnn_generated_loop(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(funcrnn_generated_loop, funcrnn::run_loop,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::Context>()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<funcrnn::Words>("loop")
                                  .Attr<int64_t>("steps")
                                  .RemainingArgs()
                                  .RemainingRets());

FUNCRNN_EXPORT XLA_FFI_Error* funcrnn_routine(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(funcrnn_routine, funcrnn::run_routine,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<funcrnn::Words>("routine")
                                  .Attr<funcrnn::Words>("settings")
                                  .Attr<int64_t>("members")
                                  .RemainingArgs()
                                  .RemainingRets());

// The name of the i-th instruction set, or null past the last.
FUNCRNN_EXPORT const char* funcrnn_instruction_set(int i) {
  const funcrnn::InstructionSet* set = funcrnn::instruction_set(i);
  return set ? set->name : nullptr;
}

FUNCRNN_EXPORT int funcrnn_has_format(int i, int format) {
  const funcrnn::InstructionSet* set = funcrnn::instruction_set(i);
  return set && format >= 0 && format < funcrnn::kFormats && set->products[format];
}

// XLA's way in to a loop that runs in parallel in time.
#include "xla/ffi/api/ffi.h"

#include <atomic>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

#include "rounds.h"

namespace ffi = xla::ffi;

namespace funcrnn::in_time {
namespace {

using Words = ffi::Span<const int64_t>;

std::atomic<int64_t> steps_in_parallel{0};

// `arrays` has six words for each. They start with the call's own buffers, in their order.
Plan read_plan(Words settings, Words arrays, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  Plan plan;
  if (settings.size() * sizeof(int64_t) != sizeof(Settings)) throw std::runtime_error("its settings do not fit");
  std::memcpy(static_cast<Settings*>(&plan), settings.begin(), sizeof(Settings));
  plan.arrays.reserve(arrays.size() / 6);
  for (const int64_t* word = arrays.begin(); word < arrays.end(); word += 6) {
    plan.arrays.push_back({Role(word[0]), word[1], word[2], word[3], word[4] != 0, word[5] != 0});
  }

  auto array = plan.arrays.begin();
  for (size_t i = 0; i < arguments.size(); ++i, ++array) {
    array->data = static_cast<char*>(arguments.get<ffi::AnyBuffer>(i)->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i, ++array) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    array->data = static_cast<char*>(result.untyped_data());
    prefer_large_pages(array->data, result.size_bytes());
  }

  // The first and the last values of the state's parts come in the same order.
  for (Role role : {Role::kFirst, Role::kLast}) {
    plan.state_bytes = 0;
    for (Array& part : plan.arrays) {
      if (part.role != role) continue;
      part.offset = plan.state_bytes;
      plan.state_bytes += round_up(part.bytes(), sizeof(int64_t));
    }
  }
  return plan;
}

// `words` has the number of the kernel's arrays, their places in the plan, and then its code.
KernelCode read_kernel(Words words, const Plan& plan) {
  const size_t count = words[0];
  KernelCode code = {words.begin() + 1 + count, words.size() - 1 - count, {}};
  code.arrays.reserve(count);
  for (size_t i = 0; i < count; ++i) code.arrays.push_back(&plan.arrays[words[1 + i]]);
  return code;
}

ffi::Error handle(ffi::ThreadPool threads, Words settings, Words arrays, Words whole, Words lanes, Words ahead,
                  Words after, ffi::RemainingArgs arguments, ffi::RemainingRets results) try {
  Plan plan = read_plan(settings, arrays, arguments, results);
  const Kernels kernels = {read_kernel(whole, plan), read_kernel(lanes, plan), read_kernel(ahead, plan),
                           read_kernel(after, plan)};
  const Pool pool = {std::max<Size>(threads.num_threads(), 1),
                     [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
  steps_in_parallel += run_loop(plan, kernels, pool);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "funcrnn's compiled loop has run out of memory");
} catch (const std::runtime_error& error) {
  return ffi::Error::Internal(std::string("funcrnn's compiled loop does not load: ") + error.what());
}

}  // namespace
}  // namespace funcrnn::in_time

FUNCRNN_EXPORT XLA_FFI_Error* funcrnn_parallel_loop(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(funcrnn_parallel_loop, funcrnn::in_time::handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<funcrnn::in_time::Words>("settings")
                                  .Attr<funcrnn::in_time::Words>("arrays")
                                  .Attr<funcrnn::in_time::Words>("whole")
                                  .Attr<funcrnn::in_time::Words>("lanes")
                                  .Attr<funcrnn::in_time::Words>("ahead")
                                  .Attr<funcrnn::in_time::Words>("after")
                                  .RemainingArgs()
                                  .RemainingRets());

// How many steps this process has run in parallel so far. Tests and benchmarks tell from it which path a call took.
FUNCRNN_EXPORT int64_t funcrnn_steps_in_parallel() { return funcrnn::in_time::steps_in_parallel; }

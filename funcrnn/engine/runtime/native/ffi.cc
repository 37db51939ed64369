// The library's boundary: the XLA handler, and the names that ../library.py reads.
#include <new>
#include <stdexcept>
#include <string>

#include "interpreter.h"
#include "memory.h"
#include "panels.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace funcrnn {
namespace {

Type type_of(ffi::DataType type) {
  switch (type) {
    case ffi::PRED:
      return Type::kBool;
    case ffi::S8:
      return Type::kInt8;
    case ffi::BF16:
      return Type::kBfloat16;
    case ffi::F16:
      return Type::kFloat16;
    case ffi::F32:
      return Type::kFloat32;
    case ffi::F64:
      return Type::kFloat64;
    default:
      throw std::invalid_argument("an array is neither boolean nor floating, nor of 8 bits");
  }
}

Array array_of(const ffi::AnyBuffer& buffer, bool writable) {
  char* data = static_cast<char*>(buffer.untyped_data());
  if (writable) prefer_large_pages(data, buffer.size_bytes());
  return {data, type_of(buffer.element_type()), {buffer.dimensions().begin(), buffer.dimensions().end()}, writable};
}

ffi::Error handle(ffi::ThreadPool threads, ffi::Span<const int64_t> words, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results) try {
  std::vector<Array> arrays;
  arrays.reserve(arguments.size() + results.size());
  for (size_t i = 0; i < arguments.size(); ++i) arrays.push_back(array_of(*arguments.get<ffi::AnyBuffer>(i), false));
  for (size_t i = 0; i < results.size(); ++i) arrays.push_back(array_of(**results.get<ffi::AnyBuffer>(i), true));
  Pool pool = {threads.num_threads(), [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
  interpret(decode(words.begin(), words.size(), arrays), pool);
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(std::string("funcrnn's CPU loop refused its plan: ") + error.what());
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "funcrnn's CPU loop has run out of memory");
}

}  // namespace
}  // namespace funcrnn

#define FUNCRNN_EXPORT extern "C" __attribute__((visibility("default")))

FUNCRNN_EXPORT XLA_FFI_Error* funcrnn_run(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    funcrnn_run, funcrnn::handle,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<ffi::Span<const int64_t>>("plan").RemainingArgs().RemainingRets());

// Each of these gives the i-th name, or null past the last.
FUNCRNN_EXPORT const char* funcrnn_instruction_set(int i) {
  const funcrnn::InstructionSet* set = funcrnn::instruction_set(i);
  return set ? set->name : nullptr;
}

FUNCRNN_EXPORT const char* funcrnn_operation(int i) {
  const funcrnn::Kernels& kernels = funcrnn::instruction_set(0)->float32;
  return i >= 0 && i < kernels.operation_count ? kernels.operations[i].name : nullptr;
}

// Whether the i-th instruction set has this format for float32 products.
FUNCRNN_EXPORT int funcrnn_has_format(int i, int format) {
  const funcrnn::InstructionSet* set = funcrnn::instruction_set(i);
  return set && format >= 0 && format < funcrnn::kFormats && set->float32.products[format];
}

// How many products have found their matrices packed already. Nothing else shows it but the time.
FUNCRNN_EXPORT int funcrnn_times_reused() { return funcrnn::Panels::times_reused(); }

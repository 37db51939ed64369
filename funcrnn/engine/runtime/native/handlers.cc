// Calls XLA's own FFI handlers from inside a loop: those of LAPACK, and the one that calls Python.
// ../handlers.py writes the settings that are read here.
#include <algorithm>
#include <exception>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "loader.h"
#include "routines.h"
#include "task.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace funcrnn {
namespace {

std::mutex handlers_mutex;
std::map<int64_t, XLA_FFI_Handler*> handlers;

XLA_FFI_Handler* handler_numbered(int64_t number) {
  const std::lock_guard<std::mutex> lock(handlers_mutex);
  const auto found = handlers.find(number);
  if (found == handlers.end()) throw std::runtime_error("it calls LAPACK, so it must be traced once in this process");
  return found->second;
}

// Versions of XLA differ in the name of the function that follows Error_Create, but not in what it takes.
[[noreturn]] void fail_with(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  struct Details {
    size_t struct_size;
    void* extension_start;
    XLA_FFI_Error* error;
    const char* message;
    int64_t code;
  } details = {sizeof(Details), nullptr, error, "", 0};
  reinterpret_cast<void (*const*)(Details*)>(&api->XLA_FFI_Error_Create)[1](&details);
  const std::string message = details.message;
  XLA_FFI_Error_Destroy_Args destroy = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  api->XLA_FFI_Error_Destroy(&destroy);
  throw std::runtime_error(message);
}

// One handler with the types of its arrays and its attributes. It points into the settings.
class HandlerCall {
 public:
  explicit HandlerCall(const int64_t* settings) {
    handler_ = handler_numbered(*settings++);
    count_ = *settings++;
    arguments_ = *settings++;
    const int64_t results = *settings++, attributes = *settings++;
    arrays_.reserve(arguments_ + results);
    for (int64_t i = 0; i < arguments_ + results; ++i) {
      const auto type = static_cast<XLA_FFI_DataType>(settings[0]);
      const int64_t bytes = settings[1], rank = settings[2];
      int64_t* shape = const_cast<int64_t*>(settings + 3);
      arrays_.push_back({{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, type, nullptr, rank, shape}, bytes});
      settings += 3 + rank;
    }
    if (attributes > kMostAttributes) throw std::runtime_error("a routine has too many attributes");
    for (attributes_ = 0; attributes_ < attributes; ++attributes_, settings += 5) {
      values_[attributes_] = {static_cast<XLA_FFI_DataType>(settings[0]), const_cast<int64_t*>(settings + 1)};
      names_[attributes_] = {reinterpret_cast<const char*>(settings + 3), static_cast<size_t>(settings[2])};
    }
  }

  void set_first_attribute(void* value) { values_[0].value = value; }

  int64_t count() const { return count_; }

  // One set of arrays at a time, so that the handler has no batch to share among the threads that we are using.
  void run(const Run& loop, void* const* buffers, int64_t first_set, int64_t end_set) {
    std::vector<void*> pointers(arrays_.size());
    std::vector<XLA_FFI_ArgType> argument_kinds(arguments_, XLA_FFI_ArgType_BUFFER);
    std::vector<XLA_FFI_RetType> result_kinds(arrays_.size() - arguments_, XLA_FFI_RetType_BUFFER);
    XLA_FFI_AttrType kinds[kMostAttributes];
    XLA_FFI_ByteSpan* names[kMostAttributes];
    void* values[kMostAttributes];
    for (int64_t i = 0; i < attributes_; ++i) {
      kinds[i] = XLA_FFI_AttrType_SCALAR;
      names[i] = &names_[i];
      values[i] = &values_[i];
    }

    XLA_FFI_CallFrame frame = {};
    frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
    frame.api = static_cast<const XLA_FFI_Api*>(loop.xla_api);
    frame.ctx = static_cast<decltype(frame.ctx)>(loop.xla_context);
    frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
    frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, arguments_, argument_kinds.data(), pointers.data()};
    frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, static_cast<int64_t>(result_kinds.size()), result_kinds.data(),
                  pointers.data() + arguments_};
    frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, attributes_, kinds, names, values};

    for (int64_t set = first_set; set < end_set; ++set) {
      for (size_t i = 0; i < arrays_.size(); ++i) {
        arrays_[i].buffer.data = static_cast<char*>(buffers[i]) + set * arrays_[i].bytes;
        pointers[i] = &arrays_[i].buffer;
      }
      if (XLA_FFI_Error* error = handler_(&frame)) fail_with(frame.api, error);
      if (frame.future) throw std::runtime_error("one of JAX's routines ends later than it returns");
    }
  }

 private:
  static constexpr int64_t kMostAttributes = 4;

  struct Array {
    XLA_FFI_Buffer buffer;
    int64_t bytes;
  };

  XLA_FFI_Handler* handler_;
  int64_t count_, arguments_, attributes_;
  std::vector<Array> arrays_;
  XLA_FFI_Scalar values_[kMostAttributes];
  XLA_FFI_ByteSpan names_[kMostAttributes];
};

void call_handler(Task& task, void* const* buffers, const int64_t* settings) {
  HandlerCall whole(settings);
  const int64_t count = whole.count(), pieces = std::min<int64_t>(count, task.members);
  if (pieces <= 1) return whole.run(task.run, buffers, 0, count);
  std::vector<std::exception_ptr> failures(pieces);
  task.share(pieces, [&](Size piece) {
    try {
      HandlerCall(settings).run(task.run, buffers, count * piece / pieces, count * (piece + 1) / pieces);
    } catch (...) {
      failures[piece] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

// The first buffer holds the callback's place among those of XLA's program, which is the handler's one attribute.
void call_python(Task& task, void* const* buffers, const int64_t* settings) {
  uint64_t index = *static_cast<const int32_t*>(buffers[0]);
  HandlerCall call(settings);
  call.set_first_attribute(&index);
  call.run(task.run, buffers + 1, 0, 1);
}

const RegisteredRoutine kHandler("handler", call_handler), kCallback("callback", call_python);

ffi::Error fence(ffi::RemainingArgs, ffi::ResultBufferR0<ffi::S32> zero, ffi::RemainingRets) {
  *zero->typed_data() = 0;
  return ffi::Error::Success();
}

}  // namespace
}  // namespace funcrnn

FUNCRNN_EXPORT XLA_FFI_Error* funcrnn_fence(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(funcrnn_fence, funcrnn::fence,
                              ffi::Ffi::Bind().RemainingArgs().Ret<ffi::BufferR0<ffi::S32>>().RemainingRets());

FUNCRNN_EXPORT void funcrnn_set_handler(int64_t number, XLA_FFI_Handler* handler) {
  const std::lock_guard<std::mutex> lock(funcrnn::handlers_mutex);
  funcrnn::handlers[number] = handler;
}

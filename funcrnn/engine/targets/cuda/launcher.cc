// The XLA custom call that launches a compiled loop on XLA's stream.
//
// The machine code is an attribute of the call, so an executable from JAX's persistent cache is complete in itself.
// The driver is opened at run time: building this needs no CUDA toolkit, and loading it no GPU.
#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// The few declarations that we need from the driver's stable binary interface.
using Handle = void*;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

constexpr int kLaunchCooperatively = 2, kLaunchInClusters = 4;
constexpr int kMostSharedBytes = 8, kAllowLargeClusters = 14;
constexpr int kLargestPortableCluster = 8;

struct Failure {
  std::string message;
};

void* FindInDriver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw Failure{std::string("the CUDA driver is missing or too old: it has no ") + name};
  return function;
}

std::string NameOfError(int error) {
  const char* name = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(FindInDriver("cuGetErrorName"))(error, &name);
  return name ? name : std::to_string(error);
}

template <class... Arguments>
void Call(const char* name, Arguments... arguments) {
  if (int error = reinterpret_cast<int (*)(Arguments...)>(FindInDriver(name))(arguments...))
    throw Failure{std::string(name) + " failed with " + NameOfError(error)};
}

// Makes a stream's context the current one, for as long as this object lives.
struct InContext {
  explicit InContext(Handle stream) {
    Call("cuStreamGetCtx", stream, &context);
    Call("cuCtxPushCurrent_v2", context);
  }
  ~InContext() { pop(&context); }

  int (*pop)(Handle*) = reinterpret_cast<int (*)(Handle*)>(FindInDriver("cuCtxPopCurrent_v2"));
  Handle context = nullptr;
};

// The attributes of the call, which launch.py sets.
struct Kernel {
  std::string_view cubin, digest;
  int64_t blocks, threads, shared_bytes, rows, steps, cluster;
  bool cooperative;
};

Handle Load(const Kernel& kernel) {
  const std::string aligned(kernel.cubin);
  Handle module = nullptr, function = nullptr;
  Call("cuModuleLoadData", &module, aligned.data());
  Call("cuModuleGetFunction", &function, module, "loop");
  Call("cuFuncSetAttribute", function, kMostSharedBytes, int(kernel.shared_bytes));
  if (kernel.cluster > kLargestPortableCluster) Call("cuFuncSetAttribute", function, kAllowLargeClusters, 1);
  return function;
}

// Each kernel is loaded once for each GPU, and stays. Loading can wait for a GPU whose collective waits for another
// GPU, so no lock is held meanwhile.
Handle Function(Handle context, const Kernel& kernel) {
  static std::mutex mutex;
  static std::map<std::pair<Handle, std::string>, Handle> loaded;
  const std::pair<Handle, std::string> key(context, kernel.digest);
  std::unique_lock<std::mutex> lock(mutex);
  if (auto known = loaded.find(key); known != loaded.end()) return known->second;
  lock.unlock();
  Handle function = Load(kernel);
  lock.lock();
  return loaded.emplace(key, function).first->second;
}

void Launch(Handle stream, const Kernel& kernel, std::vector<void*> arrays) {
  int rows = kernel.rows, steps = kernel.steps;
  std::vector<void*> parameters;
  for (void*& array : arrays) parameters.push_back(&array);
  parameters.insert(parameters.end(), {&rows, &steps});

  std::vector<LaunchAttribute> attributes;
  if (kernel.cooperative) attributes.push_back({kLaunchCooperatively, {1}});
  if (kernel.cluster > 1) attributes.push_back({kLaunchInClusters, {unsigned(kernel.cluster), 1, 1}});
  const LaunchConfig config{{unsigned(kernel.blocks), 1, 1},
                            {unsigned(kernel.threads), 1, 1},
                            unsigned(kernel.shared_bytes),
                            stream,
                            attributes.data(),
                            unsigned(attributes.size())};

  const InContext current(stream);
  Call("cuLaunchKernelEx", &config, Function(current.context, kernel), parameters.data(), static_cast<void**>(nullptr));
}

ffi::Error Reported(const Failure& failure) {
  return ffi::Error::Internal("funcrnn's CUDA loop: " + failure.message + ". backend=\"hoisted\" runs without it.");
}

// XLA runs this stage for the whole program before it launches any of it. So a kernel is never first loaded beside a
// collective of that program, which would be waiting for this GPU.
ffi::Error Initialize(Handle stream, ffi::RemainingArgs, ffi::RemainingRets, Kernel kernel) try {
  const InContext current(stream);
  Function(current.context, kernel);
  return ffi::Error::Success();
} catch (const Failure& failure) {
  return Reported(failure);
}

// The kernel takes every operand, every result, B and T. In a cooperative launch the last result starts as all ones.
ffi::Error Loop(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results, Kernel kernel) try {
  std::vector<void*> arrays;
  for (size_t i = 0; i < operands.size(); ++i) arrays.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); ++i) arrays.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  if (kernel.cooperative) {
    const size_t bytes = (*results.get<ffi::AnyBuffer>(results.size() - 1))->size_bytes();
    Call("cuMemsetD32Async", arrays.back(), ~0u, bytes / 4, stream);
  }
  Launch(stream, kernel, arrays);
  return ffi::Error::Success();
} catch (const Failure& failure) {
  return Reported(failure);
}

// Both stages take the same arguments.
template <ffi::ExecutionStage stage>
auto Binding() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::PlatformStream<Handle>>()
      .RemainingArgs()
      .RemainingRets()
      .template Attrs<Kernel>();
}

}  // namespace

// In the order of the fields.
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(Kernel, StructMember<std::string_view>("cubin"),
                                      StructMember<std::string_view>("digest"), StructMember<int64_t>("blocks"),
                                      StructMember<int64_t>("threads"), StructMember<int64_t>("shared_bytes"),
                                      StructMember<int64_t>("rows"), StructMember<int64_t>("steps"),
                                      StructMember<int64_t>("cluster"), StructMember<bool>("cooperative"));

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* funcrnn_cuda_initialize(XLA_FFI_CallFrame* frame);
extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* funcrnn_cuda_loop(XLA_FFI_CallFrame* frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(funcrnn_cuda_initialize, Initialize, Binding<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(funcrnn_cuda_loop, Loop, Binding<ffi::ExecutionStage::kExecute>());

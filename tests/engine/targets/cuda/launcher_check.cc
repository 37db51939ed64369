// The launcher against a stand-in for the CUDA driver. This file is built as libcuda.so.1, so it opens itself.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <future>

#include "launcher.cc"

namespace {

std::atomic<int> loads, launches;
std::promise<void> loading, may_finish;
int gpus[2];
bool prints_launches = false;

XLA_FFI_Args no_operands = {};
XLA_FFI_Rets no_results = {};

template <class Stage>
bool run(Stage stage, int gpu, std::string_view cubin) {
  ffi::RemainingArgs operands(&no_operands, 0);
  ffi::RemainingRets results(&no_results, 0);
  return stage(&gpus[gpu], operands, results, Kernel{cubin, cubin, 1, 32, 0, 1, 1, 1, false}).success();
}

// For XLA's CPU platform, which has no streams.
ffi::Error LoopOnCpu(ffi::RemainingArgs operands, ffi::RemainingRets results, Kernel kernel) {
  prints_launches = true;
  return Loop(gpus, operands, results, kernel);
}

// Of a kernel with one array.
void print(const LaunchConfig& config, void** parameters) {
  std::printf("blocks=%u threads=%u shared_bytes=%u rows=%d steps=%d", config.grid[0], config.block[0],
              config.shared_bytes, *static_cast<int*>(parameters[1]), *static_cast<int*>(parameters[2]));
  for (unsigned i = 0; i < config.attribute_count; ++i) {
    const LaunchAttribute& attribute = config.attributes[i];
    std::printf(" %s=%u", attribute.id == kLaunchInClusters ? "cluster" : "cooperative", attribute.value[0]);
  }
  std::printf("\n");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(loop_on_cpu, LoopOnCpu, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs<Kernel>());

#define CHECK(condition) \
  if (!(condition)) return std::printf("line %d: %s\n", __LINE__, #condition)

extern "C" {

int cuStreamGetCtx(Handle stream, Handle* context) { return *context = stream, 0; }
int cuCtxPushCurrent_v2(Handle) { return 0; }
int cuCtxPopCurrent_v2(Handle*) { return 0; }
int cuModuleGetFunction(Handle* function, Handle, const char*) { return *function = gpus, 0; }
int cuFuncSetAttribute(Handle, int, int) { return 0; }
int cuMemsetD32Async(void*, unsigned, size_t, Handle) { return 0; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_INVALID_IMAGE", 0; }

int cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** parameters, void**) {
  if (prints_launches) print(*config, parameters);
  return ++launches, !function;
}

int cuModuleLoadData(Handle*, const char* cubin) {
  if (cubin == std::string("slow")) loading.set_value(), may_finish.get_future().wait();
  return ++loads, cubin == std::string("damaged");
}

int check() {
  CHECK(run(Initialize, 0, "kernel") && loads == 1 && launches == 0);
  CHECK(run(Initialize, 0, "kernel") && run(Loop, 0, "kernel") && loads == 1 && launches == 1);
  CHECK(run(Initialize, 1, "kernel") && loads == 2);
  CHECK(!run(Initialize, 0, "damaged") && !run(Loop, 0, "damaged") && launches == 1);

  // While one GPU is kept waiting in a load, the other loads and launches.
  auto first = std::async(std::launch::async, [] { return run(Initialize, 0, "slow"); });
  loading.get_future().wait();
  auto second = std::async(std::launch::async, [] { return run(Initialize, 1, "other") && run(Loop, 1, "other"); });
  const bool went_on = second.wait_for(std::chrono::seconds(20)) == std::future_status::ready;
  may_finish.set_value();
  CHECK(went_on && first.get() && second.get());
  return 0;
}
}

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

XLA_FFI_Args no_operands = {};
XLA_FFI_Rets no_results = {};

template <class Stage>
bool run(Stage stage, int gpu, std::string_view cubin) {
  ffi::RemainingArgs operands(&no_operands, 0);
  ffi::RemainingRets results(&no_results, 0);
  return stage(&gpus[gpu], operands, results, cubin, cubin, 1, 32, 0, 1, false, 1, 1).success();
}

}  // namespace

#define CHECK(condition) \
  if (!(condition)) return std::printf("line %d: %s\n", __LINE__, #condition)

extern "C" {

int cuStreamGetCtx(Handle stream, Handle* context) { return *context = stream, 0; }
int cuCtxPushCurrent_v2(Handle) { return 0; }
int cuCtxPopCurrent_v2(Handle*) { return 0; }
int cuModuleGetFunction(Handle* function, Handle, const char*) { return *function = gpus, 0; }
int cuFuncSetAttribute(Handle, int, int) { return 0; }
int cuLaunchKernelEx(const LaunchConfig*, Handle function, void**, void**) { return ++launches, !function; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_INVALID_IMAGE", 0; }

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

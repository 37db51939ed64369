// Stands in for funcrnn/engine/targets/cuda/kernel/hardware.cuh, so that a generated kernel runs on the CPU.
//
// Each CUDA thread is a fiber. Blocks, and the threads in them, take turns in a random order, and each runs until it
// must wait: so a missing barrier gives a wrong answer. Shared memory starts as NaN. Asynchronous copies land as late
// as allowed.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#define DEVICE inline
#define KERNEL(threads) static void

using std::ceil, std::cos, std::erf, std::erfc, std::exp, std::expm1, std::fabs, std::floor, std::log, std::log1p;
using std::pow, std::signbit, std::sin, std::sqrt, std::tanh;

// What CUDA's library has beyond that of C++.
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline int __popcll(uint64_t a) { return __builtin_popcountll(a); }
inline int __clzll(uint64_t a) { return a ? __builtin_clzll(a) : 64; }

inline double erfinv(double a) {
  const double size = fabs(a);
  if (!(size < 1)) return size == 1 ? a * INFINITY : NAN;
  double x = 0;  // Newton's steps approach the root from below.
  for (int i = 0; i < 60; ++i) x += (size < 0.5 ? size - erf(x) : erfc(x) - (1 - size)) * exp(x * x) / M_2_SQRTPI;
  return std::copysign(x, a);
}
inline float erfinvf(float a) { return erfinv(a); }

constexpr unsigned MOST_POLLS = 100000;

struct alignas(16) Chunk {
  unsigned word[4];
};

namespace shim {

enum Outcome { FINISHED, STUCK, BAD_ADDRESS };

struct Barrier {
  int waiting = 0, generation = 0;
};

struct Warp {
  Barrier barrier;
  Chunk offered[32][2];
};

struct Block {
  std::vector<Chunk> memory;
  Barrier barrier;
  std::vector<Warp> warps{THREADS / 32};
};

struct Copy {
  int to, bytes;
  const void* from;
};

struct Thread {
  int block, index;
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  std::deque<std::vector<Copy>> copy_groups{1};
  const Barrier* barrier = nullptr;
  int generation = 0;
  bool finished = false;
};

static std::vector<Block> blocks;
static std::vector<Barrier> clusters;
static int cluster_blocks;
static std::function<void()> kernel;
static Thread* current;
static ucontext_t scheduler;
static Outcome outcome;

inline void yield() { swapcontext(&current->context, &scheduler); }

inline void fail(Outcome why) {
  outcome = why;
  yield();
}

inline void wait(Barrier& barrier, int count) {
  current->barrier = &barrier;
  current->generation = barrier.generation;
  if (++barrier.waiting == count) barrier = {0, barrier.generation + 1};
  yield();
}

template <class T>
T& in_block(int block, int byte) {
  std::vector<Chunk>& memory = blocks[block].memory;
  if (byte < 0 || byte + sizeof(T) > 16 * memory.size() || byte % alignof(T)) fail(BAD_ADDRESS);
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(memory.data()) + byte);
}

// Every lane of the warp offers two chunks, and then reads any lane's.
template <class Read>
auto across_warp(Chunk first, Chunk second, Read read) {
  Warp& warp = blocks[current->block].warps[current->index / 32];
  warp.offered[current->index % 32][0] = first;
  warp.offered[current->index % 32][1] = second;
  wait(warp.barrier, 32);
  const auto result = read(warp.offered, current->index % 32);
  wait(warp.barrier, 32);
  return result;
}

inline bool can_run(const Thread& thread) {
  return !thread.finished && !(thread.barrier && thread.barrier->generation == thread.generation);
}

inline void start(Thread& thread, int block, int index) {
  constexpr size_t STACK_BYTES = 1 << 16;
  thread.block = block;
  thread.index = index;
  thread.stack.reset(new char[STACK_BYTES]);
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack.get(), 0, STACK_BYTES};
  thread.context.uc_link = &scheduler;
  makecontext(&thread.context, [] { kernel(), current->finished = true; }, 0);
}

inline Outcome run(int block_count, int shared_bytes, std::function<void()> body) {
  kernel = body;
  outcome = FINISHED;
  blocks.assign(block_count,
                {std::vector<Chunk>(shared_bytes / 16, {{0x7fff7fff, 0x7fff7fff, 0x7fff7fff, 0x7fff7fff}})});
  clusters.assign(block_count / cluster_blocks, {});
  std::vector<Thread> threads(block_count * THREADS);
  for (size_t i = 0; i < threads.size(); ++i) start(threads[i], i / THREADS, i % THREADS);
  std::mt19937 random;
  while (std::any_of(threads.begin(), threads.end(), can_run)) {
    // One warp gets several turns in a row, so that it can run well ahead of the others.
    Thread* warp = &threads[random() % (threads.size() / 32) * 32];
    for (unsigned turn = 0, order = random(); turn < 32 * (1 + order / 32 % 16); ++turn) {
      current = warp + (turn ^ order) % 32;
      if (can_run(*current)) swapcontext(&scheduler, &current->context);
      if (outcome != FINISHED) return outcome;
    }
  }
  return std::all_of(threads.begin(), threads.end(), [](const Thread& t) { return t.finished; }) ? FINISHED : STUCK;
}

template <class... Parameters, size_t... I>
void call(void (*function)(Parameters...), void** values, std::index_sequence<I...>) {
  function(*static_cast<Parameters*>(values[I])...);
}

// As in the CUDA driver, `values` points at a pointer to each parameter.
template <class... Parameters>
int launch(void (*function)(Parameters...), int block_count, int shared_bytes, void** values) {
  return run(block_count, shared_bytes, [=] { call(function, values, std::index_sequence_for<Parameters...>()); });
}

template <class To, class From>
To bits_as(const From& from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

}  // namespace shim

inline int thread_index() { return shim::current->index; }
inline int block_index() { return shim::current->block; }
inline int block_count() { return shim::blocks.size(); }
inline void sync_block() { shim::wait(shim::blocks[block_index()].barrier, THREADS); }
inline void sync_cluster() {
  shim::wait(shim::clusters[block_index() / shim::cluster_blocks], shim::cluster_blocks * THREADS);
}
inline void give_up() { shim::fail(shim::STUCK); }
inline float as_float(unsigned bits) { return shim::bits_as<float>(bits); }
inline unsigned as_bits(float x) { return shim::bits_as<unsigned>(x); }
inline double as_double(unsigned low, unsigned high) { return shim::bits_as<double>(uint64_t(high) << 32 | low); }

template <class T>
T& shared(int byte) {
  return shim::in_block<T>(block_index(), byte);
}

template <class T>
T swap_with_lane(T x, int distance) {
  return shim::across_warp(shim::bits_as<Chunk>(x), {},
                           [=](auto lanes, int lane) { return shim::bits_as<T>(lanes[lane ^ distance][0]); });
}

inline unsigned short to_bfloat16(float x) {
  return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16;
}
inline unsigned short to_float16(float x) { return shim::bits_as<unsigned short>(_Float16(x)); }
inline float from_float16(unsigned short bits) { return shim::bits_as<_Float16>(bits); }
inline unsigned to_tf32(float x) { return x != x ? 0x7fffe000 : (as_bits(x) + 0x1000) & ~0x1fffu; }
inline float quick_exp2(float x) { return std::exp2(x); }
inline float quick_divide(float a, float b) { return a / b; }
inline float quick_reciprocal(float x) { return 1 / x; }

template <int BYTES>
void start_copy(int byte, const void* from) {
  if (uintptr_t(from) % BYTES) shim::fail(shim::BAD_ADDRESS);
  std::memset(&shared<char[BYTES]>(byte), 0xff, BYTES);
  shim::current->copy_groups.back().push_back({byte, BYTES, from});
}

inline void close_copy_group() { shim::current->copy_groups.emplace_back(); }

template <int UNFINISHED>
void await_copy_groups() {
  for (auto& groups = shim::current->copy_groups; groups.size() > UNFINISHED + 1; groups.pop_front())
    for (const shim::Copy& copy : groups.front()) std::memcpy(&shared<char>(copy.to), copy.from, copy.bytes);
}

inline Chunk load_fragments(int byte) {
  return shim::across_warp(shared<Chunk>(byte), {}, [](auto lanes, int lane) {
    Chunk c;
    for (int i = 0; i < 4; ++i) c.word[i] = lanes[8 * i + lane / 4][0].word[lane % 4];
    return c;
  });
}

// The fragment layouts of the PTX manual's m16n8k16 and m16n8k8, in terms of 32-bit words.
template <float (*DOT)(unsigned, unsigned)>
void mma(float (&sum)[4], const Chunk& a, unsigned b0, unsigned b1) {
  shim::across_warp(a, {{b0, b1}}, [&](auto lanes, int lane) {
    for (int i = 0; i < 4; ++i)
      for (int k = 0; k < 8; ++k)
        sum[i] += DOT(lanes[lane / 4 * 4 + k % 4][0].word[k / 4 * 2 + i / 2],
                      lanes[(lane % 4 * 2 + i % 2) * 4 + k % 4][1].word[k / 4]);
    return 0;
  });
}

inline float dot_bfloat16(unsigned a, unsigned b) {
  return as_float(a << 16) * as_float(b << 16) + as_float(a & ~0xffffu) * as_float(b & ~0xffffu);
}
inline float dot_float16(unsigned a, unsigned b) {
  return from_float16(a) * from_float16(b) + from_float16(a >> 16) * from_float16(b >> 16);
}
inline float dot_tf32(unsigned a, unsigned b) { return as_float(a & ~0x1fffu) * as_float(b & ~0x1fffu); }

#define mma_bfloat16 mma<dot_bfloat16>
#define mma_float16 mma<dot_float16>
#define mma_tf32 mma<dot_tf32>

inline void store_for_grid(Chunk* to, const Chunk& c) { *to = c; }
inline void fence_grid() {}

inline Chunk load_from_grid(const Chunk* from) {
  shim::yield();
  return *from;
}

namespace shim {

struct Counter {
  int bytes;
  bool expecting, phase;
};

inline void count(Counter& counter, int bytes) {
  counter.bytes += bytes;
  if (counter.expecting && counter.bytes == 0) counter = {0, false, !counter.phase};
}

}  // namespace shim

inline void create_counter(int counter) { shared<shim::Counter>(counter) = {}; }

inline void expect_bytes(int counter, int bytes) {
  shared<shim::Counter>(counter).expecting = true;
  shim::count(shared<shim::Counter>(counter), bytes);
}

inline bool phase_has_ended(int counter, unsigned parity) {
  shim::yield();
  return shared<shim::Counter>(counter).phase != parity;
}

inline void store_to_peer(int peer, int byte, const Chunk& c, int counter) {
  const int block = block_index() / shim::cluster_blocks * shim::cluster_blocks + peer;
  shim::in_block<Chunk>(block, byte) = c;
  shim::count(shim::in_block<shim::Counter>(block, counter), -16);
}

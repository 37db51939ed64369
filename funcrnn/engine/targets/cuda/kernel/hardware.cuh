// Every instruction that the kernel needs beyond plain C++. The tests replace this one file, to run the rest on the
// CPU.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void

// A wait that lasts this many polls, some tens of seconds, ends in an error rather than a hung GPU.
constexpr unsigned MOST_POLLS = 1u << 26;

struct alignas(16) Chunk {
  unsigned word[4];
};

extern __shared__ Chunk shared_memory[];

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void give_up() { __trap(); }
DEVICE float as_float(unsigned bits) { return __uint_as_float(bits); }
DEVICE double as_double(unsigned low, unsigned high) { return __hiloint2double(high, low); }

template <class T>
DEVICE T& shared(int byte) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(shared_memory) + byte);
}

DEVICE unsigned shared_address(int byte) { return unsigned(__cvta_generic_to_shared(shared_memory)) + byte; }

template <class T>
DEVICE T swap_with_lane(T x, int distance) {
  return __shfl_xor_sync(~0u, x, distance);
}

// Conversions, all to the nearest number.

DEVICE unsigned short to_bfloat16(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

DEVICE unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

DEVICE float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE unsigned to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Each is within two units in the last place.

DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Copies from global to shared memory that run behind the thread's back.

template <int BYTES>
DEVICE void start_copy(int byte, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(byte)), "l"(from), "n"(BYTES)
               : "memory");
}

DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int UNFINISHED>
DEVICE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

// Tensor cores.

// Lanes 8i to 8i + 7 name eight chunks. Word i of the result, in lane 4n + q, is word q of the nth of them.
DEVICE Chunk load_fragments(int byte) {
  Chunk c;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "r"(shared_address(byte))
               : "memory");
  return c;
}

#define MMA(name, shape_and_types)                                                                             \
  DEVICE void name(float (&sum)[4], const Chunk& a, unsigned b0, unsigned b1) {                                \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                               \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1));                   \
  }
MMA(mma_bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(mma_float16, "m16n8k16.row.col.f32.f16.f16.f32")
MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
#undef MMA

// Between the blocks of a grid, through the L2 cache.

DEVICE void store_for_grid(Chunk* to, const Chunk& c) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(c.word[0]), "r"(c.word[1]),
               "r"(c.word[2]), "r"(c.word[3])
               : "memory");
}

DEVICE Chunk load_from_grid(const Chunk* from) {
  Chunk c;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "l"(from)
               : "memory");
  return c;
}

DEVICE void fence_grid() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Between the blocks of a cluster, straight into one another's shared memory (sm_90 and later).
// A counter is eight bytes of shared memory; its phase flips when the bytes that it was told to expect have arrived.

DEVICE void create_counter(int counter) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(counter)) : "memory");
}

DEVICE void expect_bytes(int counter, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(counter)), "r"(bytes)
               : "memory");
}

// Other blocks write the bytes, so the wait acquires for the whole cluster. The default is the block alone.
DEVICE bool phase_has_ended(int counter, unsigned parity) {
  unsigned ended;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(ended)
      : "r"(shared_address(counter)), "r"(parity)
      : "memory");
  return ended;
}

DEVICE unsigned peer_address(int peer, int byte) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(0)), "r"(peer));
  return address + byte;
}

DEVICE void store_to_peer(int peer, int byte, const Chunk& c, int counter) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   peer_address(peer, byte)),
               "r"(c.word[0]), "r"(c.word[1]), "r"(c.word[2]), "r"(c.word[3]), "r"(peer_address(peer, counter))
               : "memory");
}

DEVICE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

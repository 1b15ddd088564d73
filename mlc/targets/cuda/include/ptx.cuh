// Thin wrappers around PTX. Nothing else holds assembly, except the shapes of `Wgmma` that a
// kernel's file spells out. The CPU check mode has its own version of each wrapper.
#pragma once

#include "types.cuh"

#ifdef MLC_CHECK_MODE
#include "check_mode.h"
#else

#define DEVICE __device__ __forceinline__
#define INLINE __attribute__((always_inline))

namespace mlc {

// Threads and blocks

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE bool any_in_warp(bool value) { return __any_sync(~0u, value); }
DEVICE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }

DEVICE void sync_named(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void arrive_named(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// As `sync_cluster`, without the fence that publishes this thread's writes.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int COUNT> DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Programmatic dependent launch: see `Order`.

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// What this multiprocessor's L1 cache holds may be older than the kernel.
DEVICE void forget_cached_memory() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// A failed assert ruins the context, so an exported model points this at a word of host memory.
extern "C" { __device__ volatile u32* mlc_bad_index; }

DEVICE void report_bad_index() {
  if (mlc_bad_index) *mlc_bad_index = 1;
  else assert(!"index out of range");
}

// Numbers

template <class T> DEVICE u32 pack_halves(float low, float high) {
  u32 bits;
  if constexpr (is_same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// Values beyond the largest become the largest.
DEVICE u32 pack_f8(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u32 upper_halves(u32 low, u32 high) { return __byte_perm(low, high, 0x7632); }

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Within two ulp; results below 2^-126 become zero.
DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float approximate_reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulp over the whole range. Quotients with one divisor share most of the work.
DEVICE float approximate_quotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// To a relative 2^-11.
DEVICE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float min_keeping_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class To, class From> DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Global memory: 1, 2, 4, 8 or 16 aligned bytes at a time. The loads are volatile so that none
// moves in front of `wait_for_previous_kernel`.

template <int BYTES> DEVICE void load_global(u32* w, const void* p) {
  if constexpr (BYTES == 1) asm volatile("ld.global.u8 %0, [%1];" : "=r"(w[0]) : "l"(p));
  if constexpr (BYTES == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(w[0]) : "l"(p));
  if constexpr (BYTES == 4) asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(p));
  if constexpr (BYTES == 8) asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(p));
  if constexpr (BYTES == 16)
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(p));
}

template <int BYTES> DEVICE void store_global(void* p, const u32* w) {
  if constexpr (BYTES == 1) asm volatile("st.global.u8 [%0], %1;" ::"l"(p), "r"(w[0]));
  if constexpr (BYTES == 2) asm volatile("st.global.u16 [%0], %1;" ::"l"(p), "r"(w[0]));
  if constexpr (BYTES == 4) asm volatile("st.global.b32 [%0], %1;" ::"l"(p), "r"(w[0]));
  if constexpr (BYTES == 8) asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(p), "r"(w[0]), "r"(w[1]));
  if constexpr (BYTES == 16)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"l"(p), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

enum class Combine { SUM, MAX, MIN };

template <Combine HOW, class T> DEVICE void combine_global(T* p, T value) {
  if constexpr (HOW == Combine::MAX) atomicMax(p, value);
  else if constexpr (HOW == Combine::MIN) atomicMin(p, value);
  else if constexpr (is_same<T, i64>) atomicAdd((u64*)p, u64(value));
  else atomicAdd(p, value);
}

DEVICE void add_global4(float* p, float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(p), "f"(a), "f"(b), "f"(c), "f"(d));
#else
  atomicAdd(p, a), atomicAdd(p + 1, b), atomicAdd(p + 2, c), atomicAdd(p + 3, d);
#endif
}

// Shared memory, by 32-bit address

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return (u32)__cvta_generic_to_shared(dynamic_shared);
}

DEVICE u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

DEVICE void store_shared(u32 address, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE void load_shared2(u32 address, float& a, float& b) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(a), "=f"(b) : "r"(address) : "memory");
}

// To the same address in block `rank` of the cluster.
DEVICE void store_shared4_at(int rank, u32 address, float a, float b, float c, float d) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
               "st.shared::cluster.v4.f32 [remote], {%2, %3, %4, %5}; }"
               ::"r"(address), "r"(rank), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}

DEVICE void load_shared4(u32 address, float& a, float& b, float& c, float& d) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(a), "=f"(b), "=f"(c), "=f"(d) : "r"(address) : "memory");
}

DEVICE void store_shared4(u32 address, float a, float b, float c, float d) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}

// Lets the tensor cores see this thread's stores.
DEVICE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barriers in shared memory

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier that block `rank` of the cluster has at this address.
DEVICE void barrier_arrive_at(u32 barrier, u32 rank) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(rank) : "memory");
}

// Arrives, and makes the phase wait for `bytes` more from the copy engine.
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// The copy engine (TMA)

DEVICE void prefetch_tensor_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

#define MLC_FOR_RANK(INSTRUCTION)                                                    \
  if constexpr (RANK == 2) INSTRUCTION("2d", "{%4, %5}");                            \
  if constexpr (RANK == 3) INSTRUCTION("3d", "{%4, %5, %6}");                        \
  if constexpr (RANK == 4) INSTRUCTION("4d", "{%4, %5, %6, %7}");                    \
  if constexpr (RANK == 5) INSTRUCTION("5d", "{%4, %5, %6, %7, %8}");
#define MLC_TMA(TEXT)                                                                \
  asm volatile(TEXT ::"r"(destination), "l"(map), "r"(barrier), "h"(blocks),         \
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory")
#define MLC_LOAD(DIMS, AT)                                                           \
  MLC_TMA("cp.async.bulk.tensor." DIMS ".shared::cluster.global.mbarrier::complete_tx::bytes" \
          " [%0], [%1, " AT "], [%2];")
#define MLC_MULTICAST(DIMS, AT)                                                      \
  MLC_TMA("cp.async.bulk.tensor." DIMS ".shared::cluster.global.mbarrier::complete_tx::bytes" \
          ".multicast::cluster [%0], [%1, " AT "], [%2], %3;")

// Copies one box to the same address in each of the cluster's first BLOCKS blocks, or in this one.
template <int RANK, int BLOCKS>
DEVICE void tma_load(u32 destination, const TensorMap* map, u32 barrier, const int (&at)[5]) {
  u16 blocks = (1 << BLOCKS) - 1;
  if constexpr (BLOCKS == 1) { MLC_FOR_RANK(MLC_LOAD) } else { MLC_FOR_RANK(MLC_MULTICAST) }
}

// Copies what one tap of a filter reads at consecutive positions, the first at (c, w, h, n).
DEVICE void tma_load_pixels(u32 destination, const TensorMap* map, u32 barrier, const int (&at)[4], u16 across, u16 down) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(destination), "l"(map), "r"(barrier),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(across), "h"(down) : "memory");
}

// Tensor cores (WGMMA)

// 64 x K times K x N, where K is 32 bytes, added to `d` if `accumulate`. A is a descriptor or four registers.
template <class T, int N, bool A_TRANSPOSED, bool B_TRANSPOSED> struct Wgmma;

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of a register across the asynchronous products.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

}  // namespace mlc

#endif

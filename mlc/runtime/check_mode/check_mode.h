// The wrappers of ptx.cuh, for running a kernel on the CPU. This header includes no library, so
// that a kernel compiles quickly; the work is done in emulator.cpp.
#pragma once

#include "types.cuh"

#define DEVICE inline
#define INLINE
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#undef UNROLL
#undef NO_UNROLL
#define UNROLL
#define NO_UNROLL

namespace mlc {

namespace emulator {

enum class Kind { F8, F16, BF16 };

struct Product {
  float* d;
  const u32* a_registers;
  u64 a, b;
  int width;
  Kind kind;
  bool a_transposed, b_transposed, accumulate;
};

[[noreturn]] void fail(const char* message);
void check_global(const void* address, int bytes, bool writes);
void* access_shared(u32 address, int bytes, bool writes, int rank = -1);
void copy_box(u32 destination, const TensorMap* map, u32 barrier, const int (&at)[6], int rank, int blocks);
void start_product(const Product& product);
void finish_products(int pending);
u16 float_to_f16(float value);
u16 float_to_bf16(float value);

// Calls a kernel with parameters laid out as cuLaunchKernel takes them.
template <class... Parameters> void call(void (*kernel)(Parameters...), void** parameters) {
  struct InOrder { InOrder(void (*run)(Parameters...), Parameters... values) { run(values...); } };
  auto next = [&]<class T>(T*) {
    T value;
    __builtin_memcpy(&value, *parameters++, sizeof(T));
    return value;
  };
  InOrder{kernel, next((Parameters*)nullptr)...};
}

}  // namespace emulator

u32 thread_index();
u32 block_index();
u32 block_count();
u32 shared_base();
void sync_warp();
void sync_block();
void sync_cluster();
inline void meet_cluster() { sync_cluster(); }
u32 shuffle(u32 value, u32 lane);
void sync_named(u32 id, u32 threads);
void arrive_named(u32 id, u32 threads);
void wait_for_previous_kernel();
void report_bad_index();
void barrier_init(u32 barrier, u32 arrivals);
void barrier_arrive(u32 barrier);
void barrier_arrive_at(u32 barrier, u32 rank);
void barrier_expect(u32 barrier, u32 bytes);
void barrier_wait(u32 barrier, u32 parity);
void fence_for_async_reads();
void wgmma_fence();
void wgmma_commit();
float f16_to_float(u16 bits);
u32 pack_f8(float low, float high);

inline u32 shuffle_xor(u32 value, u32 mask) { return shuffle(value, thread_index() % 32 ^ mask); }
inline bool any_in_warp(bool value) {
  for (u32 mask = 1; mask < 32; mask *= 2) value |= shuffle_xor(value, mask);
  return value;
}

inline u32 upper_halves(u32 low, u32 high) { return low >> 16 | (high & 0xffff0000u); }
inline void allow_next_kernel() {}
inline void forget_cached_memory() { wait_for_previous_kernel(); }
inline void fence_barrier_init() {}
inline void prefetch_tensor_map(const TensorMap*) {}
inline void pin(float&) {}
inline void pin(u32&) {}
template <int COUNT> void give_up_registers() {}
template <int COUNT> void take_registers() {}
template <int PENDING> void wgmma_wait() { emulator::finish_products(PENDING); }

template <class To, class From> To bit_cast(From from) { return __builtin_bit_cast(To, from); }

template <class T> u32 pack_halves(float low, float high) {
  auto convert = is_same<T, f16> ? emulator::float_to_f16 : emulator::float_to_bf16;
  return convert(low) | u32(convert(high)) << 16;
}

template <int BYTES> void load_global(u32* words, const void* address) {
  emulator::check_global(address, BYTES, false);
  words[0] = 0;
  __builtin_memcpy(words, address, BYTES);
}

template <int BYTES> void store_global(void* address, const u32* words) {
  emulator::check_global(address, BYTES, true);
  __builtin_memcpy(address, words, BYTES);
}

enum class Combine { SUM, MAX, MIN };

template <Combine HOW, class T> void combine_global(T* address, T value) {
  emulator::check_global(address, sizeof(T), true);
  if constexpr (HOW == Combine::SUM) *address += value;
  else if (HOW == Combine::MAX ? value > *address : value < *address) *address = value;
}

inline void add_global4(float* address, float a, float b, float c, float d) {
  emulator::check_global(address, 16, true);
  address[0] += a, address[1] += b, address[2] += c, address[3] += d;
}

inline u32 load_shared(u32 address) { return *(u32*)emulator::access_shared(address, 4, false); }
inline void store_shared(u32 address, u32 word) { *(u32*)emulator::access_shared(address, 4, true) = word; }

inline void load_shared2(u32 address, float& a, float& b) {
  auto* values = (float*)emulator::access_shared(address, 8, false);
  a = values[0], b = values[1];
}

inline void load_shared4(u32 address, float& a, float& b, float& c, float& d) {
  auto* values = (float*)emulator::access_shared(address, 16, false);
  a = values[0], b = values[1], c = values[2], d = values[3];
}

inline void store_shared4_at(int rank, u32 address, float a, float b, float c, float d) {
  auto* values = (float*)emulator::access_shared(address, 16, true, rank);
  values[0] = a, values[1] = b, values[2] = c, values[3] = d;
}

inline void store_shared4(u32 address, float a, float b, float c, float d) {
  store_shared4_at(-1, address, a, b, c, d);
}

template <int RANK, int BLOCKS>
void tma_load(u32 destination, const TensorMap* map, u32 barrier, const int (&at)[5]) {
  emulator::copy_box(destination, map, barrier, {at[0], at[1], at[2], at[3], at[4]}, RANK, BLOCKS);
}

inline void tma_load_pixels(u32 destination, const TensorMap* map, u32 barrier, const int (&at)[4], u16 across, u16 down) {
  emulator::copy_box(destination, map, barrier, {at[0], at[1], at[2], at[3], across, down}, 4, 1);
}

template <class T, int N, bool A_TRANSPOSED, bool B_TRANSPOSED> struct Wgmma {
  using Kind = emulator::Kind;
  static constexpr Kind KIND = is_same<T, f8> ? Kind::F8 : is_same<T, f16> ? Kind::F16 : Kind::BF16;
  static_assert(N % 8 == 0 && N <= 256);
  static void run(float (&d)[N / 2], u64 a, u64 b, bool accumulate) {
    emulator::start_product({d, nullptr, a, b, N, KIND, A_TRANSPOSED, B_TRANSPOSED, accumulate});
  }
  static void run(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) {
    emulator::start_product({d, a, 0, b, N, KIND, false, B_TRANSPOSED, accumulate});
  }
};

#define MLC_UNARY(name)                                          \
  inline float name(float x) { return __builtin_##name##f(x); }  \
  inline double name(double x) { return __builtin_##name(x); }
#define MLC_BINARY(name)                                                     \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }  \
  inline double name(double x, double y) { return __builtin_##name(x, y); }

MLC_UNARY(fabs) MLC_UNARY(floor) MLC_UNARY(ceil) MLC_UNARY(rint) MLC_UNARY(trunc) MLC_UNARY(sqrt)
MLC_UNARY(exp) MLC_UNARY(exp2) MLC_UNARY(expm1) MLC_UNARY(log) MLC_UNARY(log2) MLC_UNARY(log10)
MLC_UNARY(log1p) MLC_UNARY(erf) MLC_UNARY(erfc) MLC_UNARY(sin) MLC_UNARY(cos) MLC_UNARY(tan)
MLC_UNARY(asin) MLC_UNARY(acos) MLC_UNARY(atan) MLC_UNARY(sinh) MLC_UNARY(cosh) MLC_UNARY(tanh)
MLC_UNARY(asinh) MLC_UNARY(acosh) MLC_UNARY(atanh) MLC_UNARY(lgamma) MLC_BINARY(hypot)
MLC_BINARY(fmod) MLC_BINARY(fmax) MLC_BINARY(pow) MLC_BINARY(atan2) MLC_BINARY(copysign)

template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float approximate_exp2(float x) { return x < -126 ? 0 : exp2(x); }
inline float approximate_tanh(float x) { return __builtin_tanhf(x); }
inline float approximate_quotient(float a, float b) { return a / b; }
inline float approximate_reciprocal(float x) { return 1 / x; }
inline float max_keeping_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_keeping_nan(float a, float b) { return a < b || a != a ? a : b; }

}  // namespace mlc

// The element types of the IR, and what every other header needs.
#pragma once

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

namespace mlc {

using i1 = bool;
using u8 = unsigned char;
using i8 = signed char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// Narrow floats exist only in memory. In registers they are floats that have been rounded.
struct f8 { u8 bits; };  // e4m3
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

struct alignas(64) TensorMap { u64 opaque[16]; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;

}  // namespace mlc

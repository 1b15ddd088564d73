// The IR's scalar functions, where C++ has no operator or function that means the same.
#pragma once

#include "ptx.cuh"

namespace mlc {

template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;

DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }
DEVICE float not_a_number() { return bit_cast<float>(0x7fc00000u); }

template <class T> DEVICE float unpack_half(u32 pair, int which) {
  if constexpr (is_same<T, f16>) return f16_to_float(which ? pair >> 16 : pair);
  else return bit_cast<float>(which ? pair & 0xffff0000u : pair << 16);
}

template <class T> DEVICE float round_to(float x) {
  u32 pair = pack_halves<T>(0, x);
  return is_same<T, bf16> ? bit_cast<float>(pair) : unpack_half<T>(pair, 1);
}

// Integers wrap, which C++ promises only of unsigned ones.
template <class T> DEVICE T add(T a, T b) { return T(u64(a) + u64(b)); }
template <class T> DEVICE T sub(T a, T b) { return T(u64(a) - u64(b)); }
template <class T> DEVICE T mul(T a, T b) { return T(u64(a) * u64(b)); }
template <class T> DEVICE T neg(T a) { return T(0 - u64(a)); }
template <class T> DEVICE T bitwise_not(T a) { return is_same<T, bool> ? T(!a) : T(~i64(a)); }

// As in PyTorch, a shift by a negative amount or by the whole width moves every bit out.
template <class T> DEVICE T bitwise_left_shift(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(u64(a) << b) : T(0); }
template <class T> DEVICE T bitwise_right_shift(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(-(a < 0)); }

// Seven rounds of Philox-2x32, each a wide product and a three-way xor.
DEVICE i64 philox(i64 seed, i64 counter) {
  u32 first = counter ^ seed, second = u64(counter ^ seed) >> 32;
  UNROLL for (u32 step = 0; step < 7; ++step) {
    u64 product = u64(first) * 0xD256D193u;
    first = u32(product >> 32) ^ second ^ step * 0x9E3779B9u, second = product;
  }
  return u64(second) << 32 | first;
}

template <class T> DEVICE T absolute(T a) {
  if constexpr (is_float<T>) return fabs(a);
  else return a < 0 ? neg(a) : a;
}

template <class T> DEVICE T maximum(T a, T b) {
  if constexpr (is_same<T, float>) return max_keeping_nan(a, b);
  else return a > b || a != a ? a : b;
}

template <class T> DEVICE T minimum(T a, T b) {
  if constexpr (is_same<T, float>) return min_keeping_nan(a, b);
  else return a < b || a != a ? a : b;
}

template <class T> DEVICE T logaddexp(T a, T b) {
  return maximum(a, b) + log1p(exp(a == b ? T(0) : -fabs(a - b)));  // Equal infinities have no gap.
}

// Elements past the end of a tensor hold 0, so dividing by 0 must not trap.
template <class T> DEVICE T truncated_remainder(T a, T b) {
  if constexpr (is_float<T>) return fmod(a, b);
  else return b == 0 || i64(b) == -1 ? T(0) : T(a % b);
}

template <class T> DEVICE T floored_remainder(T a, T b) {
  T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}

template <class T> DEVICE T floor_divide(T a, T b) {
  T rest = truncated_remainder(a, b);
  bool one_less = rest != 0 && (rest < 0) != (b < 0);
  if constexpr (is_float<T>) {
    T quotient = (a - rest) / b - one_less;
    if (b == 0) return a / b;
    if (quotient == 0) return copysign(T(0), a / b);
    return floor(quotient) + (quotient - floor(quotient) > T(0.5));
  } else {
    return b == 0 ? T(0) : i64(b) == -1 ? neg(a) : T(a / b - one_less);
  }
}

template <class T> DEVICE T power(T base, T exponent) {
  if constexpr (is_float<T>) {
    return pow(base, exponent);
  } else {
    if (exponent < 0) return base == 1 || i64(base) == -1 ? (exponent % 2 ? base : T(1)) : T(0);
    T result = 1;
    for (u64 rest = exponent; rest; rest /= 2, base = mul(base, base))
      if (rest % 2) result = mul(result, base);
    return result;
  }
}

DEVICE float flushed_exp2(float x) { return approximate_exp2(x); }
DEVICE double flushed_exp2(double x) { return exp2(x); }

DEVICE float sigmoid(float x) { return approximate_reciprocal(1 + exp(-x)); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <class T> DEVICE T gelu(T x) { return x * T(0.5) * (1 + erf(x * T(0.70710678118654752440))); }

// GELU for a result in half precision, at a third of the instructions. The polynomial is
// log2 of the normal distribution's tail, to a relative 4e-6 for |x| < 4, and falls from there on.
DEVICE float gelu_for_halves(float x) {
  float a = fabs(x), p = -1.4898567e-06f;
  p = fma(p, a, 5.57753871e-05f);
  p = fma(p, a, -0.000892270964f);
  p = fma(p, a, 0.00838394358f);
  p = fma(p, a, -0.053753322f);
  p = fma(p, a, -0.458632489f);
  p = fma(p, a, -1.15119512f);
  float tail = approximate_exp2(fma(p, a, -1.0f));
  return x * (x > 0 ? 1 - tail : tail);
}

}  // namespace mlc

// RUN: mlc-opt %s | mlc-opt | filecheck %s

// Equal expressions have one spelling, and row-major strides are left out.
mlc.symbol s0 hint 8
mlc.symbol s1 hint 8
mlc.func @main(%x: f32[s0, s1] strides [s1, 1]) {
  // CHECK: %x: f32[s0, s1])
  // CHECK-NEXT: size<s0 + s1>
  %a = mlc.size : size<s1 + s0>
  // CHECK-NEXT: size<2*s0 + 1>
  %b = mlc.size : size<(8*s0 + 5) floordiv 4>
  // CHECK-NEXT: size<1>
  %c = mlc.size : size<(8*s0 + 5) mod 4>
  // CHECK-NEXT: size<s0>
  %d = mlc.size : size<s0*(s1 + 1) - s1*s0>
  // CHECK-NEXT: size<7>
  %e = mlc.size : size<max(3, 7)>
  mlc.return %x
}

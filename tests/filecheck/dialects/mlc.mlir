// RUN: mlc-opt %s | mlc-opt | filecheck %s
// RUN: mlc-opt %s --print-op-generic | mlc-opt | filecheck %s

mlc.config target "triton" arch 80 multiprocessors 108 allow_tf32 autotune
mlc.symbol s0 hint 8
mlc.symbol s1 hint 16 lowest 2 highest 512
// CHECK:      mlc.config target "triton" arch 80 multiprocessors 108 allow_tf32 autotune
// CHECK-NEXT: mlc.symbol s0 hint 8
// CHECK-NEXT: mlc.symbol s1 hint 16 lowest 2 highest 512

mlc.func @main(
    %x: f16[s0, 4],
    %w: bf16[4, 6] strides [1, 4] weight "layer.w",
    %count: size<s1>) {
  %twice = mlc.size : size<2*s1 + 1>
  %half = mlc.constant 0.5 : f16
  %lowest = mlc.constant -inf : f32[s0, 1]
  %tiny = mlc.constant 1.0e-12 : f64
  %yes = mlc.constant true : i1
  %position = mlc.index 4*d0 + d1 : i64[s0, 4]
  %inside = mlc.within [d1 < 3, d0 < s1] : i1[s0, 4]
  %scaled = mlc.map mul(%x, %half) : f32[s0, 4]
  %kept = mlc.map where(%inside, %scaled, %lowest) : f32[s0, 4]
  %column = mlc.strided %x offset 1 : f16[s0] strides [4]
  %values, %order = mlc.extern "aten.sort.stable"(%x) args [{operand = 0}] kwargs {stable = true} : f16[s0, 4], i64[s0, 4]
  %product = mlc.extern "aten.mul.Tensor"(%values, %x) args [{operand = 0}, {operand = 1}] vendor : f16[s0, 4]
  mlc.return %kept, %twice
}
// CHECK:      mlc.func @main(
// CHECK-NEXT:     %x: f16[s0, 4],
// CHECK-NEXT:     %w: bf16[4, 6] strides [1, 4] weight "layer.w",
// CHECK-NEXT:     %count: size<s1>) {
// CHECK-NEXT:   %twice = mlc.size : size<2*s1 + 1>
// CHECK-NEXT:   %half = mlc.constant 0.5 : f16
// CHECK-NEXT:   %lowest = mlc.constant -inf : f32[s0, 1]
// CHECK-NEXT:   %tiny = mlc.constant 1.0e-12 : f64
// CHECK-NEXT:   %yes = mlc.constant true : i1
// CHECK-NEXT:   %position = mlc.index 4*d0 + d1 : i64[s0, 4]
// CHECK-NEXT:   %inside = mlc.within [d1 < 3, d0 < s1] : i1[s0, 4]
// CHECK-NEXT:   %scaled = mlc.map mul(%x, %half) : f32[s0, 4]
// CHECK-NEXT:   %kept = mlc.map where(%inside, %scaled, %lowest) : f32[s0, 4]
// CHECK-NEXT:   %column = mlc.strided %x offset 1 : f16[s0] strides [4]
// CHECK-NEXT:   %values, %order = mlc.extern "aten.sort.stable"(%x) args [{operand = 0}] kwargs {stable = true} : f16[s0, 4], i64[s0, 4]
// CHECK-NEXT:   %product = mlc.extern "aten.mul.Tensor"(%values, %x) args [{operand = 0}, {operand = 1}] vendor : f16[s0, 4]
// CHECK-NEXT:   mlc.return %kept, %twice
// CHECK-NEXT: }

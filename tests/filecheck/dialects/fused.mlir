// RUN: mlc-opt %s | mlc-opt | filecheck %s
// RUN: mlc-opt %s --print-op-generic | mlc-opt | filecheck %s

fused.kernel @lookup(%rows: i64[4], %table: f32[80]) -> (%out: f32[4])
    over [m < 4, n < 8] {
  %row = fused.load %rows[m] : i64
  %entry = fused.load %table[8*i0 + n] with(%row) guards [n < 7] checks [10] : f32
  %top = fused.reduce max %entry : f32
  %running = fused.scan sum %entry : f32
  fused.store %out[m] = %top
}
// CHECK:      fused.kernel @lookup(%rows: i64[4], %table: f32[80]) -> (%out: f32[4])
// CHECK-NEXT:     over [m < 4, n < 8] {
// CHECK-NEXT:   %row = fused.load %rows[m] : i64
// CHECK-NEXT:   %entry = fused.load %table[8*i0 + n] with(%row) guards [n < 7] checks [10] : f32
// CHECK-NEXT:   %top = fused.reduce max %entry : f32
// CHECK-NEXT:   %running = fused.scan sum %entry : f32
// CHECK-NEXT:   fused.store %out[m] = %top
// CHECK-NEXT: }

fused.kernel @gated(%x: f16[8192], %w: f16[8192]) -> (%out: f16[8192])
    over [m < 128, n < 64] schedule {tile = {m = 64, n = 64, k = 64}} {
  %a = mlc.strided %x : f16[128, 64]
  %first = mlc.strided %w : f16[64, 64]
  %second = mlc.strided %w offset 4096 : f16[64, 64] strides [1, 64]
  %gate, %up = fused.matmul %a, %first, %second : f32, f32
  %y = mlc.map mul(%gate, %up) : f16
  %top = fused.reduce_runs max %y : f16
  fused.store %out[64*m + n] = %top
}
// CHECK:      fused.kernel @gated(%x: f16[8192], %w: f16[8192]) -> (%out: f16[8192])
// CHECK-NEXT:     over [m < 128, n < 64] schedule {tile = {m = 64, n = 64, k = 64}} {
// CHECK-NEXT:   %a = mlc.strided %x : f16[128, 64]
// CHECK-NEXT:   %first = mlc.strided %w : f16[64, 64]
// CHECK-NEXT:   %second = mlc.strided %w offset 4096 : f16[64, 64] strides [1, 64]
// CHECK-NEXT:   %gate, %up = fused.matmul %a, %first, %second : f32, f32
// CHECK-NEXT:   %y = mlc.map mul(%gate, %up) : f16
// CHECK-NEXT:   %top = fused.reduce_runs max %y : f16
// CHECK-NEXT:   fused.store %out[64*m + n] = %top
// CHECK-NEXT: }

fused.kernel @attend(%x: f16[8192], %bias: f16[4096]) -> (%out: f32[8192])
    over [b0 < 2, m < 64, n < 64] {
  %q = mlc.strided %x : f16[2, 64, 64]
  %y = fused.attention %q, %q, %q scale 0.125 causal : f32 (%score: f32) {
    %extra = fused.load %bias[64*m + k] : f16
    %biased = mlc.map add(%score, %extra) : f32
    mlc.return %biased
  }
  fused.store %out[4096*b0 + 64*m + n] = %y
}
// CHECK:      fused.kernel @attend(%x: f16[8192], %bias: f16[4096]) -> (%out: f32[8192])
// CHECK-NEXT:     over [b0 < 2, m < 64, n < 64] {
// CHECK-NEXT:   %q = mlc.strided %x : f16[2, 64, 64]
// CHECK-NEXT:   %y = fused.attention %q, %q, %q scale 0.125 causal : f32 (%score: f32) {
// CHECK-NEXT:     %extra = fused.load %bias[64*m + k] : f16
// CHECK-NEXT:     %biased = mlc.map add(%score, %extra) : f32
// CHECK-NEXT:     mlc.return %biased
// CHECK-NEXT:   }
// CHECK-NEXT:   fused.store %out[4096*b0 + 64*m + n] = %y
// CHECK-NEXT: }

mlc.func @main(
    %rows: i64[4],
    %table: f32[10, 8]) {
  %tops = fused.call @lookup(%rows, %table) : f32[4]
  mlc.return %tops
}
// CHECK:      mlc.func @main(
// CHECK-NEXT:     %rows: i64[4],
// CHECK-NEXT:     %table: f32[10, 8]) {
// CHECK-NEXT:   %tops = fused.call @lookup(%rows, %table) : f32[4]
// CHECK-NEXT:   mlc.return %tops
// CHECK-NEXT: }

fused.kernel @chained(%x: f16[4096]) -> (%out: f32[4096])
    over [b0 < 1, m < 64, n < 64] {
  %a = mlc.strided %x : f16[1, 64, 64]
  %sums = fused.chain %a, %a, %a, %a : f32 (%s: f32, %t: f32) {
    mlc.return %t
  }
  fused.store %out[64*m + n] = %sums
}
// CHECK:      %sums = fused.chain %a, %a, %a, %a : f32 (%s: f32, %t: f32) {

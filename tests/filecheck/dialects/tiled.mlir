// RUN: mlc-opt %s | mlc-opt | filecheck %s
// RUN: mlc-opt %s --print-op-generic | mlc-opt | filecheck %s

tiled.kernel @total(%x: f32[4000]) -> (%out: f32[4])
    over [m < 4, n < 1000] schedule {tile = {m = 2, n = 256}} {
  %zero = mlc.constant 0.0 : f32[2, 256]
  %sums = tiled.loop carrying(%zero) : f32[2, 256] (%so_far: f32[2, 256]) {
    %terms = tiled.load %x[1000*m + n] guards [n < 1000] : f32[2, 256]
    %next = mlc.map add(%so_far, %terms) : f32[2, 256]
    mlc.return %next
  }
  %sum = tiled.reduce sum %sums : f32[2, 1]
  %running, %after = tiled.scan sum %sums after %sum : f32[2, 256], f32[2, 1]
  tiled.store %out[m] = %sum
}
// CHECK:      tiled.kernel @total(%x: f32[4000]) -> (%out: f32[4])
// CHECK-NEXT:     over [m < 4, n < 1000] schedule {tile = {m = 2, n = 256}} {
// CHECK-NEXT:   %zero = mlc.constant 0.0 : f32[2, 256]
// CHECK-NEXT:   %sums = tiled.loop carrying(%zero) : f32[2, 256] (%so_far: f32[2, 256]) {
// CHECK-NEXT:     %terms = tiled.load %x[1000*m + n] guards [n < 1000] : f32[2, 256]
// CHECK-NEXT:     %next = mlc.map add(%so_far, %terms) : f32[2, 256]
// CHECK-NEXT:     mlc.return %next
// CHECK-NEXT:   }
// CHECK-NEXT:   %sum = tiled.reduce sum %sums : f32[2, 1]
// CHECK-NEXT:   %running, %after = tiled.scan sum %sums after %sum : f32[2, 256], f32[2, 1]
// CHECK-NEXT:   tiled.store %out[m] = %sum
// CHECK-NEXT: }

tiled.kernel @product(%x: f16[6400], %w: f16[8192]) -> (%out: f32[12800])
    over [m < 100, n < 128] schedule {tile = {m = 64, n = 128, k = 64}, stages = 4} {
  %a = mlc.strided %x : f16[100, 64]
  %b = mlc.strided %w : f16[64, 128]
  %y = tiled.matmul %a, %b : f32[64, 128]
  %sums = tiled.reduce_runs sum %y : f32[64, 128]
  tiled.store %out[128*m + n] = %sums guards [m < 100]
}
// CHECK:      tiled.kernel @product(%x: f16[6400], %w: f16[8192]) -> (%out: f32[12800])
// CHECK-NEXT:     over [m < 100, n < 128] schedule {tile = {m = 64, n = 128, k = 64}, stages = 4} {
// CHECK-NEXT:   %a = mlc.strided %x : f16[100, 64]
// CHECK-NEXT:   %b = mlc.strided %w : f16[64, 128]
// CHECK-NEXT:   %y = tiled.matmul %a, %b : f32[64, 128]
// CHECK-NEXT:   %sums = tiled.reduce_runs sum %y : f32[64, 128]
// CHECK-NEXT:   tiled.store %out[128*m + n] = %sums guards [m < 100]
// CHECK-NEXT: }

tiled.kernel @attend(%x: f16[16384], %bias: f16[128]) -> (%out: f32[16384])
    over [b0 < 2, m < 128, n < 64] schedule {tile = {m = 64, n = 64, k = 128}} {
  %q = mlc.strided %x : f16[2, 128, 64]
  %y = tiled.attention %q, %q, %q scale 0.125 : f32[64, 64] (%score: f32[64, 128]) {
    %extra = tiled.load %bias[k] : f16[1, 128]
    %biased = mlc.map add(%score, %extra) : f32[64, 128]
    mlc.return %biased
  }
  tiled.store %out[8192*b0 + 64*m + n] = %y
}
// CHECK:      tiled.kernel @attend(%x: f16[16384], %bias: f16[128]) -> (%out: f32[16384])
// CHECK-NEXT:     over [b0 < 2, m < 128, n < 64] schedule {tile = {m = 64, n = 64, k = 128}} {
// CHECK-NEXT:   %q = mlc.strided %x : f16[2, 128, 64]
// CHECK-NEXT:   %y = tiled.attention %q, %q, %q scale 0.125 : f32[64, 64] (%score: f32[64, 128]) {
// CHECK-NEXT:     %extra = tiled.load %bias[k] : f16[1, 128]
// CHECK-NEXT:     %biased = mlc.map add(%score, %extra) : f32[64, 128]
// CHECK-NEXT:     mlc.return %biased
// CHECK-NEXT:   }
// CHECK-NEXT:   tiled.store %out[8192*b0 + 64*m + n] = %y
// CHECK-NEXT: }

tiled.kernel @chained(%x: f16[4096]) -> (%out: f32[4096])
    over [b0 < 1, m < 64, n < 64] schedule {tile = {m = 64, n = 64, k = 32}} {
  %a = mlc.strided %x : f16[1, 64, 64]
  %sums = tiled.chain %a, %a, %a, %a : f32[64, 64] (%s: f32[64, 32], %t: f32[64, 32]) {
    mlc.return %t
  }
  tiled.store %out[64*m + n] = %sums
}
// CHECK:      %sums = tiled.chain %a, %a, %a, %a : f32[64, 64] (%s: f32[64, 32], %t: f32[64, 32]) {

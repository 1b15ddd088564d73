// RUN: mlc-opt %s -p tile | filecheck %s

// Tiles that divide the domain need no guards. A value has size 1 where it does not vary.
// CHECK-LABEL: tiled.kernel @even
// CHECK:      tiled.load %x[64*m + n] : f32[4, 32]
// CHECK-NEXT: tiled.load %bias[n] : f32[1, 32]
// CHECK-NEXT: mlc.map add({{.*}}) : f32[4, 32]
// CHECK-NEXT: tiled.store %out[64*m + n]
// CHECK-NOT:  guards
fused.kernel @even(%x: f32[512], %bias: f32[64]) -> (%out: f32[512])
    over [m < 8, n < 64] schedule {tile = {m = 4, n = 32}} {
  %a = fused.load %x[64*m + n] : f32
  %b = fused.load %bias[n] : f32
  %y = mlc.map add(%a, %b) : f32
  fused.store %out[64*m + n] = %y
}

// A row that fits one tile needs no loop, and what lies past its end is neutral.
// CHECK-LABEL: tiled.kernel @ragged
// CHECK-NOT:  tiled.loop
// CHECK:      tiled.load %x[50*m + n] guards [m < 7, n < 50] : f32[4, 64]
// CHECK-NEXT: mlc.within [n < 50]
// CHECK-NEXT: mlc.constant -inf
// CHECK-NEXT: mlc.map where
// CHECK-NEXT: tiled.reduce max {{.*}} : f32[4, 1]
// CHECK-NEXT: tiled.store %out[m] = {{.*}} guards [m < 7]
fused.kernel @ragged(%x: f32[350]) -> (%out: f32[7])
    over [m < 7, n < 50] schedule {tile = {m = 4, n = 64}} {
  %a = fused.load %x[50*m + n] : f32
  %top = fused.reduce max %a : f32
  fused.store %out[m] = %top
}

// A longer row takes one loop to reduce and another to use the result.
// CHECK-LABEL: tiled.kernel @long_rows
// CHECK:      tiled.loop carrying(%{{.*}}) : f32[1, 256]
// CHECK:      tiled.reduce sum
// CHECK-NEXT: tiled.loop carrying()
// CHECK-NEXT:   tiled.load
// CHECK-NEXT:   mlc.map div
// CHECK-NEXT:   tiled.store
fused.kernel @long_rows(%x: f32[2048]) -> (%out: f32[2048])
    over [m < 2, n < 1024] schedule {tile = {m = 1, n = 256}} {
  %a = fused.load %x[1024*m + n] : f32
  %total = fused.reduce sum %a : f32
  %y = mlc.map div(%a, %total) : f32
  fused.store %out[1024*m + n] = %y
}

// CHECK-LABEL: tiled.kernel @product
// CHECK:      tiled.matmul {{.*}} : f32[64, 128]
// CHECK-NEXT: tiled.store {{.*}} guards [m < 100]
fused.kernel @product(%x: f16[6400], %w: f16[8192]) -> (%out: f32[12800])
    over [m < 100, n < 128] schedule {tile = {m = 64, n = 128, k = 64}} {
  %a = mlc.strided %x : f16[100, 64]
  %b = mlc.strided %w : f16[64, 128]
  %y = fused.matmul %a, %b : f32
  fused.store %out[128*m + n] = %y
}

// Inside the region, the columns are keys.
// CHECK-LABEL: tiled.kernel @attend
// CHECK:      tiled.attention {{.*}} : f32[64, 64] (%{{.*}}: f32[64, 128])
// CHECK-NEXT:   tiled.load %bias[k] guards [k < 192] : f16[1, 128]
fused.kernel @attend(%x: f16[12288], %bias: f16[192]) -> (%out: f32[12288])
    over [b0 < 1, m < 192, n < 64] schedule {tile = {m = 64, n = 64, k = 128}} {
  %q = mlc.strided %x : f16[1, 192, 64]
  %y = fused.attention %q, %q, %q : f32 (%score: f32) {
    %extra = fused.load %bias[k] : f16
    %biased = mlc.map add(%score, %extra) : f32
    mlc.return %biased
  }
  fused.store %out[64*m + n] = %y
}

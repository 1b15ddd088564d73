// RUN: mlc-opt %s | mlc-opt | filecheck %s
// RUN: mlc-opt %s --print-op-generic | mlc-opt | filecheck %s

mlc.symbol s0 hint 8
// CHECK:      mlc.symbol s0 hint 8

mlc.func @indexing(
    %x: f32[s0, 6],
    %rows: i64[3, 1]) {
  %transposed = graph.view %x[d1, d0] : f32[6, s0]
  %flat = graph.view %x[d0 floordiv 6, d0 mod 6] : f32[6*s0]
  %padded = graph.pad %x[d0, d1 - 1] fill -inf : f32[s0, 8]
  %picked = graph.gather %x[i0, d1] with(%rows) : f32[3, 6]
  %written = graph.scatter %x[i0, d1] = %picked with(%rows) : f32[s0, 6]
  %joined = graph.concat %x, %picked along 0 : f32[s0 + 3, 6]
  %total = graph.reduce sum %x over [0, 1] : f32[1, 1]
  %running = graph.scan max %x over [0] : f32[s0, 6]
  %copy = graph.materialize %x : f32[s0, 6] strides [1, s0]
  graph.assign %x = %written
  mlc.return %joined
}
// CHECK:      mlc.func @indexing(
// CHECK-NEXT:     %x: f32[s0, 6],
// CHECK-NEXT:     %rows: i64[3, 1]) {
// CHECK-NEXT:   %transposed = graph.view %x[d1, d0] : f32[6, s0]
// CHECK-NEXT:   %flat = graph.view %x[d0 floordiv 6, d0 mod 6] : f32[6*s0]
// CHECK-NEXT:   %padded = graph.pad %x[d0, d1 - 1] fill -inf : f32[s0, 8]
// CHECK-NEXT:   %picked = graph.gather %x[i0, d1] with(%rows) : f32[3, 6]
// CHECK-NEXT:   %written = graph.scatter %x[i0, d1] = %picked with(%rows) : f32[s0, 6]
// CHECK-NEXT:   %joined = graph.concat %x, %picked along 0 : f32[s0 + 3, 6]
// CHECK-NEXT:   %total = graph.reduce sum %x over [0, 1] : f32[1, 1]
// CHECK-NEXT:   %running = graph.scan max %x over [0] : f32[s0, 6]
// CHECK-NEXT:   %copy = graph.materialize %x : f32[s0, 6] strides [1, s0]
// CHECK-NEXT:   graph.assign %x = %written
// CHECK-NEXT:   mlc.return %joined
// CHECK-NEXT: }

mlc.func @products(
    %a: f16[2, s0, 64],
    %b: f16[2, 64, 32],
    %image: f16[1, 8, 10, 10],
    %filters: f16[16, 4, 3, 3],
    %pixels: f16[1, 10, 10, 8],
    %taps: f16[9, 8, 16],
    %bias: f16[s0, s0]) {
  %product = graph.matmul %a, %b : f32[2, s0, 32]
  %features = graph.convolution %image, %filters stride [2, 2] padding [1, 1] dilation [1, 1] groups 2 : f16[1, 16, 5, 5]
  %windows = graph.matmul %pixels, %taps patches {filter = [3, 3], stride = [1, 1], padding = [1, 1], dilation = [1, 1]} : f16[100, 16]
  %mixed = graph.attention %a, %a, %a with(%bias) scale 0.125 causal zero_masked_rows : f16[2, s0, 64] (%score: f32, %extra: f16) {
    %biased = mlc.map add(%score, %extra) : f32
    mlc.return %biased
  }
  mlc.return %product, %features, %mixed
}
// CHECK:      mlc.func @products(
// CHECK-NEXT:     %a: f16[2, s0, 64],
// CHECK-NEXT:     %b: f16[2, 64, 32],
// CHECK-NEXT:     %image: f16[1, 8, 10, 10],
// CHECK-NEXT:     %filters: f16[16, 4, 3, 3],
// CHECK-NEXT:     %pixels: f16[1, 10, 10, 8],
// CHECK-NEXT:     %taps: f16[9, 8, 16],
// CHECK-NEXT:     %bias: f16[s0, s0]) {
// CHECK-NEXT:   %product = graph.matmul %a, %b : f32[2, s0, 32]
// CHECK-NEXT:   %features = graph.convolution %image, %filters stride [2, 2] padding [1, 1] dilation [1, 1] groups 2 : f16[1, 16, 5, 5]
// CHECK-NEXT:   %windows = graph.matmul %pixels, %taps patches {filter = [3, 3], stride = [1, 1], padding = [1, 1], dilation = [1, 1]} : f16[100, 16]
// CHECK-NEXT:   %mixed = graph.attention %a, %a, %a with(%bias) scale 0.125 causal zero_masked_rows : f16[2, s0, 64] (%score: f32, %extra: f16) {
// CHECK-NEXT:     %biased = mlc.map add(%score, %extra) : f32
// CHECK-NEXT:     mlc.return %biased
// CHECK-NEXT:   }
// CHECK-NEXT:   mlc.return %product, %features, %mixed
// CHECK-NEXT: }

mlc.func @chained(%a: f16[2, 8, 16], %b: f16[2, 4, 16], %keep: f32[4]) {
  %sums = graph.chain %a, %b, %a, %b with(%keep) triangle "lower" : f32[2, 8, 16] (%s: f32, %t: f32, %kept: f32) {
    %weight = mlc.map fma(%s, %t, %kept) : f32
    mlc.return %weight
  }
  mlc.return %sums
}
// CHECK:      %sums = graph.chain %a, %b, %a, %b with(%keep) triangle "lower" : f32[2, 8, 16] (%s: f32, %t: f32, %kept: f32) {

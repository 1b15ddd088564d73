// RUN: mlc-opt %s --split-input-file -p freeze | filecheck %s
// RUN: mlc-opt %s --split-input-file -p freeze,fuse,freeze | filecheck %s --check-prefix FUSED

// CHECK-LABEL: mlc.func @init(
// CHECK-NEXT: %gain: f32[8] weight "gain",
// CHECK-NEXT: %variance: f32[8] weight "variance") {
// CHECK-NEXT: %root = mlc.map rsqrt(%variance)
// CHECK-NEXT: %scale = mlc.map mul(%gain, %root)
// CHECK-NEXT: mlc.return %scale
// CHECK-LABEL: mlc.func @main(
// CHECK: %folded: f32[8] weight "@init.0") {
// CHECK-NEXT: %wide = graph.view %folded[d1] : f32[4, 8]
// CHECK-NEXT: %outer = mlc.map add(%wide, %rows) : f32[4, 8]
// CHECK-NEXT: %next = mlc.map exp(%count)
// CHECK-NEXT: %y = mlc.map mul(%x, %outer)
// CHECK-NEXT: %fresh = mlc.map neg(%gain)
// CHECK-NEXT: %random = mlc.extern
mlc.config freeze
mlc.func @main(%x: f32[4, 8], %gain: f32[8] weight "gain", %variance: f32[8] weight "variance",
    %rows: f32[4, 1] weight "rows", %count: f32[8] weight "count") {
  %root = mlc.map rsqrt(%variance) : f32[8]
  %scale = mlc.map mul(%gain, %root) : f32[8]
  %wide = graph.view %scale[d1] : f32[4, 8]
  %outer = mlc.map add(%wide, %rows) : f32[4, 8]
  %next = mlc.map exp(%count) : f32[8]
  %y = mlc.map mul(%x, %outer) : f32[4, 8]
  %fresh = mlc.map neg(%gain) : f32[8]
  %random = mlc.extern "aten.bernoulli.default"(%gain) args [{operand = 0}] : f32[8]
  %z = mlc.map add(%y, %random) : f32[4, 8]
  graph.assign %count = %next
  mlc.return %z, %fresh
}

// -----

// Rows of 9 halves are not aligned, so the cast weight is copied again, and only the copy is kept.
// CHECK-LABEL: mlc.func @init(
// FUSED: mlc.func @main(
// FUSED: mlc.func @init(
// FUSED-NEXT: %w: f32[16, 9] weight "w") {
// FUSED-NEXT: fused.call
// FUSED-NEXT: %[[PACKED:.*]] = fused.call {{.*}} strides [16, 1]
// FUSED-NEXT: mlc.return %[[PACKED]]
// FUSED: mlc.func @main(
// FUSED-NEXT: %x: f16[32, 16],
// FUSED-NEXT: %w: f32[16, 9] weight "w",
// FUSED-NEXT: strides [16, 1] weight "@init.0") {
// FUSED-NEXT: fused.call @matmul
// FUSED-NEXT: mlc.return
mlc.config freeze
mlc.func @main(%x: f16[32, 16], %w: f32[16, 9] weight "w") {
  %half = mlc.map cast(%w) : f16[16, 9]
  %y = graph.matmul %x, %half : f16[32, 9]
  mlc.return %y
}

// -----

// Without the promise, nothing moves.
// CHECK: graph.matmul
// CHECK-NOT: @init
// CHECK: %y = mlc.map mul(%x, %root)
// CHECK-NEXT: mlc.return %y
mlc.func @main(%x: f32[8], %w: f32[8] weight "w") {
  %root = mlc.map sqrt(%w) : f32[8]
  %y = mlc.map mul(%x, %root) : f32[8]
  mlc.return %y
}

// RUN: mlc-opt %s --split-input-file -p quantize | filecheck %s

// Each row of the left operand and each column of the right one gets a scale.
mlc.config precision "fp8"
mlc.func @main(%x: f16[512, 256], %w: f16[256, 384]) {
  // CHECK: graph.reduce max {{.*}} : f32[512, 1]
  // CHECK: mlc.map cast({{.*}}) : f8[512, 256]
  // CHECK: graph.reduce max {{.*}} : f32[384, 1]
  // CHECK: mlc.map cast({{.*}}) : f8[384, 256]
  // CHECK: graph.matmul {{.*}} : f32[512, 384]
  %y = graph.matmul %x, %w : f16[512, 384]
  mlc.return %y
}

// -----

// A small product stays as it is.
mlc.config precision "fp8"
mlc.func @main(%x: f16[16, 256], %w: f16[256, 384]) {
  // CHECK: mlc.func @main
  // CHECK-NOT: f8[
  // CHECK: graph.matmul %x, %w : f16[16, 384]
  %y = graph.matmul %x, %w : f16[16, 384]
  mlc.return %y
}

// -----

// So does any product in a module that does not ask for FP8.
mlc.func @main(%x: f16[512, 256], %w: f16[256, 384]) {
  // CHECK: mlc.func @main
  // CHECK-NOT: f8[
  // CHECK: graph.matmul %x, %w : f16[512, 384]
  %y = graph.matmul %x, %w : f16[512, 384]
  mlc.return %y
}

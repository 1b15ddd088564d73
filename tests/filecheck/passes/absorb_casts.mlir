// RUN: mlc-opt %s -p legalize,fuse,absorb-casts | filecheck %s

// The rounded weights are a result too, so the matmul writes them out.
// CHECK-NOT: @copy
// CHECK: fused.kernel @[[NAME:matmul_\d+]](%{{\w+}}: f16[1024], %[[WIDE:\w+]]: f32[2048])
// CHECK: %[[RIGHT:\w+]] = mlc.strided %[[WIDE]] : f32[64, 32]
// CHECK-NEXT: %[[COPY:\w+]] = mlc.strided %rounded : f16[64, 32]
// CHECK-NEXT: fused.matmul %{{\w+}}, %[[RIGHT]], %[[COPY]] : f32
// CHECK: fused.call @[[NAME]](%x, %weight) : f16[16, 32], f16[64, 32]
mlc.func @main(%x: f16[16, 64], %weight: f32[64, 32]) {
  %cast = mlc.map cast(%weight) : f16[64, 32]
  %rounded = graph.materialize %cast : f16[64, 32]
  %product = graph.matmul %x, %rounded : f16[16, 32]
  %result = graph.materialize %product : f16[16, 32]
  mlc.return %result, %rounded
}

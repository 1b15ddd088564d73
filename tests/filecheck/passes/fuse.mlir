// RUN: mlc-opt %s --split-input-file -p fuse | filecheck %s

// A view becomes an address, and a chain of maps one kernel.
// CHECK-LABEL: builtin.module
// CHECK:      fused.kernel
// CHECK:        fused.load
// CHECK-NEXT:   mlc.map exp
// CHECK-NEXT:   mlc.map neg
// CHECK-NEXT:   fused.store
// CHECK-NOT:  fused.kernel
// CHECK:      fused.call
// CHECK-NEXT: mlc.return
mlc.func @main(%x: f32[8, 32]) {
  %a = mlc.map exp(%x) : f32[8, 32]
  %t = graph.view %a[d1, d0] : f32[32, 8]
  %y = mlc.map neg(%t) : f32[32, 8]
  mlc.return %y
}

// -----

// Reductions of the same rows share a kernel, which has both outputs.
// CHECK-LABEL: builtin.module
// CHECK:      fused.reduce max
// CHECK-NOT:  fused.kernel
// CHECK:      fused.reduce sum
// CHECK-NOT:  fused.kernel
// CHECK:      %{{.*}}, %{{.*}} = fused.call
// CHECK-NEXT: mlc.return
mlc.func @main(%x: f32[64, 128]) {
  %top = graph.reduce max %x over [1] : f32[64, 1]
  %shifted = mlc.map sub(%x, %top) : f32[64, 128]
  %total = graph.reduce sum %shifted over [1] : f32[64, 1]
  mlc.return %shifted, %total
}

// -----

// Reductions along different dimensions do not.
// CHECK-LABEL: builtin.module
// CHECK:      fused.kernel
// CHECK:        fused.reduce max
// CHECK:      fused.kernel
// CHECK:        fused.reduce sum
mlc.func @main(%x: f32[64, 128]) {
  %top = graph.reduce max %x over [1] : f32[64, 1]
  %shifted = mlc.map sub(%x, %top) : f32[64, 128]
  %total = graph.reduce sum %shifted over [0] : f32[1, 128]
  mlc.return %total
}

// -----

// Matmuls that share an input are one main loop, with their users as its epilogue.
// CHECK-LABEL: builtin.module
// CHECK:      fused.matmul %{{.*}}, %{{.*}}, %{{.*}} : f32, f32
// CHECK-NOT:  fused.kernel
// CHECK:      mlc.map gelu
// CHECK-NOT:  fused.kernel
// CHECK:      fused.call
// CHECK-NEXT: mlc.return
mlc.func @main(%x: f16[128, 64], %w1: f16[64, 128], %w2: f16[64, 128]) {
  %gate = graph.matmul %x, %w1 : f16[128, 128]
  %up = graph.matmul %x, %w2 : f16[128, 128]
  %active = mlc.map gelu(%gate) : f16[128, 128]
  %y = mlc.map mul(%active, %up) : f16[128, 128]
  mlc.return %y
}

// -----

// A matmul of a matmul needs two launches. Their equal kernels are defined once.
// CHECK-LABEL: builtin.module
// CHECK:      fused.kernel @[[KERNEL:\w+]](
// CHECK-NOT:  fused.kernel
// CHECK:      fused.call @[[KERNEL]](%x, %w)
// CHECK-NEXT: fused.call @[[KERNEL]](
mlc.func @main(%x: f16[128, 64], %w: f16[64, 64]) {
  %a = graph.matmul %x, %w : f16[128, 64]
  %y = graph.matmul %a, %w : f16[128, 64]
  mlc.return %y
}

// -----

// Nothing fuses across a fallback.
// CHECK-LABEL: builtin.module
// CHECK:      fused.call
// CHECK-NEXT: mlc.extern "aten.cumsum.default"
// CHECK-NEXT: fused.call
mlc.func @main(%x: f32[64]) {
  %a = mlc.map exp(%x) : f32[64]
  %b = mlc.extern "aten.cumsum.default"(%a) args [{operand = 0}, 0] : f32[64]
  %y = mlc.map neg(%b) : f32[64]
  mlc.return %y
}

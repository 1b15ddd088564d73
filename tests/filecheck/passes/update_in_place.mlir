// RUN: mlc-opt %s --split-input-file -p fuse,update-in-place | filecheck %s

// CHECK-NOT: @copy
// CHECK-LABEL: mlc.func @main(
// CHECK: fused.call @add_{{.*}}(%x, %y, %x)
// CHECK-NEXT: mlc.return
mlc.func @main(%x: f32[64], %y: f32[64]) {
  %new = mlc.map add(%x, %y) : f32[64]
  graph.assign %x = %new
  mlc.return
}

// -----

// Each element comes from another one, which may have been overwritten already.
// CHECK-LABEL: mlc.func @main(
// CHECK: %[[NEW:.*]] = fused.call @neg_{{.*}}(%x) :
// CHECK-NEXT: fused.call @copy_{{.*}}(%[[NEW]], %x)
mlc.func @main(%x: f32[64]) {
  %flipped = graph.view %x[63 - d0] : f32[64]
  %new = mlc.map neg(%flipped) : f32[64]
  graph.assign %x = %new
  mlc.return
}

// RUN: mlc-opt %s -p fuse,batch-launches | filecheck %s

// CHECK: fused.kernel @batched_
// CHECK-NEXT: over [m < 1, n < 64] {
// CHECK-NEXT: fused.load %{{.*}}[n] : f32
// CHECK-NEXT: fused.load %{{.*}}[n] guards [n < 10] : f32
// CHECK-NEXT: mlc.map exp
// CHECK-NEXT: fused.store %{{.*}}[n] = %{{[0-9]+$}}
// CHECK-NEXT: mlc.map sin
// CHECK-NEXT: fused.store {{.*}} guards [n < 10]

// The sum has to wait, and the last kernel is too long to run beside the short ones.
// CHECK-LABEL: mlc.func @main(
// CHECK: fused.call @batched_{{.*}}(%a, %b)
// CHECK-NEXT: fused.call @sum_
// CHECK-NEXT: fused.call @neg_{{.*}}(%long)
// CHECK-NEXT: mlc.return
mlc.func @main(%a: f32[64], %b: f32[10], %long: f32[200000]) {
  %x = mlc.map exp(%a) : f32[64]
  %kept = graph.materialize %x : f32[64]
  %some = graph.view %kept[2*d0] : f32[32]
  %total = graph.reduce sum %some over [0] : f32[1]
  %y = mlc.map sin(%b) : f32[10]
  %z = mlc.map neg(%long) : f32[200000]
  mlc.return %kept, %total, %y, %z
}

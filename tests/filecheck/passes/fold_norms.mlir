// RUN: mlc-opt %s -p 'fold-norms{fewest=0},simplify,fuse' | filecheck %s

mlc.config freeze
mlc.func @main(%a: f16[8, 16], %v: f16[16, 64], %w: f16[64, 24] weight "w") {
  %x = graph.matmul %a, %v : f16[8, 64]
  %squares = mlc.map mul(%x, %x) : f32[8, 64]
  %total = graph.reduce sum %squares over [1] : f32[8, 1]
  %scale = mlc.map rsqrt(%total) : f32[8, 1]
  %normed = mlc.map mul(%x, %scale) : f16[8, 64]
  %y = graph.matmul %normed, %w : f16[8, 24]
  mlc.return %y
}

// The first matmul stores a sum for each run of 32 columns.
// CHECK:      fused.matmul
// CHECK:      [[RUN:%\d+]] = fused.reduce_runs sum
// CHECK-NEXT: fused.store {{%\w+}}[8*(n floordiv 32) + m] = [[RUN]]

// The second one scales its rows.
// CHECK:      [[PRODUCT:%\d+]] = fused.matmul
// CHECK:      [[SCALE:%\d+]] = fused.load {{%\w+}}[m] : f32
// CHECK:      mlc.map fma([[PRODUCT]], [[SCALE]],

// RUN: mlc-opt %s -p merge-projections,simplify | filecheck %s

mlc.config freeze
mlc.func @main(%x: f16[8, 16], %q: f16[16, 64] weight "q", %k: f16[16, 32] weight "k", %g: f16[16, 64] weight "g") {
  %0 = graph.matmul %x, %q : f16[8, 64]
  %queries = graph.view %0[d1, 16*d0 + d2] : f16[4, 8, 16]
  %1 = graph.matmul %x, %k : f16[8, 32]
  %keys = graph.view %1[d1, 16*d0 + d2] : f16[2, 8, 16]
  %2 = graph.matmul %x, %g : f16[8, 64]
  %gate = mlc.map sigmoid(%2) : f16[8, 64]
  mlc.return %queries, %keys, %gate
}

// CHECK:      graph.concat {{.*}} along 0 : f16[96, 16]
// CHECK:      [[BOTH:%\w+]] = graph.matmul %x, {{%\w+}} : f16[8, 96]
// CHECK-NEXT: graph.view [[BOTH]][d1, 16*d0 + d2] : f16[4, 8, 16]
// CHECK-NEXT: graph.view [[BOTH]][d1, 16*d0 + d2 + 64] : f16[2, 8, 16]

// This one keeps its epilogue.
// CHECK-NEXT: graph.matmul %x, %g

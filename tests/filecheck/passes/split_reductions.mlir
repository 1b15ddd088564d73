// RUN: mlc-opt %s -p split-reductions | filecheck %s

// The padding is neutral for the reduction.
// CHECK-LABEL: @one_long_row
// CHECK:      graph.pad {{.*}} fill -inf
// CHECK-NEXT: graph.reduce max
// CHECK-NEXT: graph.reduce max {{.*}} over [0]
mlc.func @one_long_row(%x: f32[1, 4000001]) {
  %y = graph.reduce max %x over [1] : f32[1, 1]
  mlc.return %y
}

// CHECK-LABEL: @partial_sums_of_halves_are_f32
// CHECK:      graph.reduce sum {{.*}} : f32[
// CHECK-NEXT: graph.reduce sum {{.*}} : f16[
mlc.func @partial_sums_of_halves_are_f32(%x: f16[4194304]) {
  %y = graph.reduce sum %x over [0] : f16[1]
  mlc.return %y
}

// CHECK-LABEL: @many_rows
// CHECK:      %y = graph.reduce sum %x over [1]
// CHECK-NEXT: mlc.return %y
mlc.func @many_rows(%x: f32[8192, 4096]) {
  %y = graph.reduce sum %x over [1] : f32[8192, 1]
  mlc.return %y
}

// CHECK-LABEL: @one_short_row
// CHECK:      %y = graph.reduce sum %x over [1]
// CHECK-NEXT: mlc.return %y
mlc.func @one_short_row(%x: f32[1, 1000]) {
  %y = graph.reduce sum %x over [1] : f32[1, 1]
  mlc.return %y
}

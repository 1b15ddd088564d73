// RUN: mlc-opt %s -p simplify | filecheck %s

// CHECK-LABEL: @views_compose
// CHECK:      graph.view %x[d1 + 1, d0] : f32[6, 2]
// CHECK-NOT:  graph.view
mlc.func @views_compose(%x: f32[4, 6]) {
  %t = graph.view %x[d1, d0] : f32[6, 4]
  %y = graph.view %t[d0, d1 + 1] : f32[6, 2]
  mlc.return %y
}

// CHECK-LABEL: @widening_and_back_folds
// CHECK-NOT:  cast
// CHECK:      mlc.return %x
mlc.func @widening_and_back_folds(%x: f16[4]) {
  %wide = mlc.map cast(%x) : f32[4]
  %y = mlc.map cast(%wide) : f16[4]
  mlc.return %y
}

// CHECK-LABEL: @narrowing_and_back_rounds
// CHECK:      mlc.map cast(%x) : f16[4]
// CHECK-NEXT: mlc.map cast({{.*}}) : f32[4]
mlc.func @narrowing_and_back_rounds(%x: f32[4]) {
  %narrow = mlc.map cast(%x) : f16[4]
  %y = mlc.map cast(%narrow) : f32[4]
  mlc.return %y
}

// CHECK-LABEL: @repeated_and_unused_ops_go
// CHECK:      %x: f32[4]
// CHECK-NEXT: %a = mlc.map exp(%x)
// CHECK-NEXT: mlc.map add(%a, %a)
// CHECK-NEXT: mlc.return
mlc.func @repeated_and_unused_ops_go(%x: f32[4]) {
  %a = mlc.map exp(%x) : f32[4]
  %b = mlc.map exp(%x) : f32[4]
  %unused = mlc.map log(%x) : f32[4]
  %y = mlc.map add(%a, %b) : f32[4]
  mlc.return %y
}

// CHECK-LABEL: @ops_that_round_differently_stay
// CHECK:      mlc.map exp(%x) : f16[4]
// CHECK-NEXT: mlc.map exp(%x) : bf16[4]
mlc.func @ops_that_round_differently_stay(%x: f32[4]) {
  %a = mlc.map exp(%x) : f16[4]
  %b = mlc.map exp(%x) : bf16[4]
  mlc.return %a, %b
}

// Times zero would lose a NaN, and plus zero the sign of -0.
// CHECK-LABEL: @only_exact_identities_fold
// CHECK:      %b = mlc.map mul(%x, %zero)
// CHECK-NEXT: %c = mlc.map add(%x, %zero)
// CHECK-NEXT: mlc.return %x, %b, %c
mlc.func @only_exact_identities_fold(%x: f32[4]) {
  %one = mlc.constant 1.0 : f32
  %zero = mlc.constant 0.0 : f32
  %a = mlc.map mul(%x, %one) : f32[4]
  %b = mlc.map mul(%x, %zero) : f32[4]
  %c = mlc.map add(%x, %zero) : f32[4]
  mlc.return %a, %b, %c
}

// CHECK-LABEL: @division_by_a_power_of_two
// CHECK:      mlc.constant 0.25 : f32
// CHECK-NEXT: mlc.map mul(%x,
// CHECK:      mlc.map div(%x, %three)
mlc.func @division_by_a_power_of_two(%x: f32[4]) {
  %four = mlc.constant 4.0 : f32
  %a = mlc.map div(%x, %four) : f32[4]
  %three = mlc.constant 3.0 : f32
  %b = mlc.map div(%x, %three) : f32[4]
  mlc.return %a, %b
}

// CHECK-LABEL: @known_indices_make_a_view
// CHECK:      graph.view %x[2*d0] : f32[4]
// CHECK:      graph.gather %x[i0]
mlc.func @known_indices_make_a_view(%x: f32[8]) {
  %even = mlc.index 2*d0 : i64[4]
  %a = graph.gather %x[i0] with(%even) : f32[4]
  %too_far = mlc.index 3*d0 : i64[4]
  %b = graph.gather %x[i0] with(%too_far) : f32[4]
  mlc.return %a, %b
}

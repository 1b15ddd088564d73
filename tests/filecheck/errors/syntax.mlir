// RUN: mlc-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: syntax.mlir:5:8: unknown op 'graph.veiw'; did you mean 'graph.view'?
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.veiw %x[d0, d1] : f32[4, 6]
  mlc.return
}

// -----

// CHECK: syntax.mlir:12:20: unknown element type 'fp32'; did you mean 'f32'?
mlc.func @main(%x: fp32[4]) {
  mlc.return
}

// -----

// CHECK: %z is used before it is defined
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.map exp(%z) : f32[4, 6]
  mlc.return
}

// -----

// CHECK: expected ':' and the result's type
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.map exp(%x)
  mlc.return
}

// -----

// CHECK: unknown property of mlc.strided 'ofset'; did you mean 'offset'?
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.strided %x ofset 1 : f32[4]
  mlc.return
}

// -----

// CHECK: 1 strides for 2 dimensions
mlc.func @main(%x: f32[4, 6] strides [1]) {
  mlc.return
}

// -----

// CHECK: sizes and strides must not be negative
mlc.func @main(%x: f32[-4]) {
  mlc.return
}

// -----

// CHECK: this string has an unknown escape, or is not closed on its line
mlc.config target "cuda arch 90 multiprocessors 132 allow_tf32 autotune

// -----

// CHECK: a divisor must be positive
mlc.func @main(%x: f32[4 floordiv 0]) {
  mlc.return
}

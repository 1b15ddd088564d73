// RUN: mlc-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: graph.view: needs 2 indices
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.view %x[d0] : f32[4]
  mlc.return
}

// -----

// CHECK: graph.view: the index d0 + 1 leaves a dimension of size 4
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.view %x[d0 + 1, d1] : f32[4, 6]
  mlc.return
}

// -----

// CHECK: graph.gather: indices must be i64
mlc.func @main(%x: f32[4, 6], %i: i32[2]) {
  %y = graph.gather %x[i0, 0] with(%i) : f32[2]
  mlc.return
}

// -----

// CHECK: graph.scatter: cannot change the shape
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.scatter %x[d0, d1] = %x : f32[4, 7]
  mlc.return
}

// -----

// CHECK: graph.concat: the parts add up to 8
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.concat %x, %x along 0 : f32[9, 6]
  mlc.return
}

// -----

// CHECK: graph.reduce: unknown reduction 'summ'; did you mean 'sum'?
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.reduce summ %x over [1] : f32[4, 1]
  mlc.return
}

// -----

// CHECK: graph.reduce: the result must have the shape [4, 1]
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.reduce sum %x over [1] : f32[4]
  mlc.return
}

// -----

// CHECK: graph.matmul: cannot multiply f32[4, 6] by f32[4, 6]
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.matmul %x, %x : f32[4, 6]
  mlc.return
}

// -----

// CHECK: graph.convolution: the channels differ
mlc.func @main(%x: f32[1, 3, 8], %w: f32[4, 2, 1]) {
  %y = graph.convolution %x, %w stride [1] padding [0] dilation [1] : f32[1, 4, 8]
  mlc.return
}

// -----

// CHECK: mlc.return: uses a value that is not defined before it
mlc.func @main(%x: f32[1, 4, 8], %outside: f32) {
  %y = graph.attention %x, %x, %x : f32[1, 4, 8] (%score: f32) {
    mlc.return %outside
  }
  mlc.return
}

// -----

// CHECK: graph.assign: only an argument can be assigned
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.map exp(%x) : f32[4, 6]
  graph.assign %y = %x
  mlc.return
}

// -----

// CHECK: graph.pad: inf cannot be cast to i32
mlc.func @main(%x: i32[4]) {
  %y = graph.pad %x[d0 - 1] fill inf : i32[6]
  mlc.return %y
}

// -----

// CHECK: graph.pad: nan cannot be cast to i64
mlc.func @main(%x: i64[4]) {
  %y = graph.pad %x[d0 - 1] fill nan : i64[6]
  mlc.return %y
}

// -----

// CHECK: graph.scan: runs along one dimension
mlc.func @main(%x: f32[4, 6]) {
  %y = graph.scan sum %x over [0, 1] : f32[4, 6]
  mlc.return %y
}

// -----

// CHECK: graph.scan: logsumexp needs floats
mlc.func @main(%x: i64[4]) {
  %y = graph.scan logsumexp %x over [0] : i64[4]
  mlc.return %y
}

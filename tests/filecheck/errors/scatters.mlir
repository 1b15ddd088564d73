// RUN: mlc-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: graph.scatter: cannot combine f16; widen it
mlc.func @main(%x: f16[4], %i: i64[4]) {
  %y = graph.scatter %x[i0] = %x with(%i) combine "sum" : f16[4]
  mlc.return
}

// -----

// CHECK: graph.scatter: can combine f32 only by sum
mlc.func @main(%x: f32[4], %i: i64[4]) {
  %y = graph.scatter %x[i0] = %x with(%i) combine "max" : f32[4]
  mlc.return
}

// -----

// CHECK: mlc.map: bitcast pairs f32 with i32, f64 with i64
mlc.func @main(%x: f32[4]) {
  %y = mlc.map bitcast(%x) : i64[4]
  mlc.return
}

// -----

// CHECK: mlc.map: philox works on i64
mlc.func @main(%x: i32[4]) {
  %y = mlc.map philox(%x, %x) : i32[4]
  mlc.return
}

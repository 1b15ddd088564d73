// RUN: mlc-opt %s -t cuda | filecheck %s
// RUN: mlc-opt %s -t triton | filecheck %s

// CHECK:     # main.py
// CHECK:     aten.mm.default
// CHECK-NOT: Launch('
mlc.func @main(%x: f64[64, 64]) {
  %y = graph.matmul %x, %x : f64[64, 64]
  mlc.return %y
}

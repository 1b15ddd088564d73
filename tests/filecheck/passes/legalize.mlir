// RUN: mlc-opt %s -p legalize | filecheck %s

// CHECK-LABEL: @half_matmul_stays
// CHECK-NOT:  mlc.extern
// CHECK:      graph.matmul %a, %b
mlc.func @half_matmul_stays(%a: f16[64, 64], %b: f16[64, 64]) {
  %y = graph.matmul %a, %b : f16[64, 64]
  mlc.return %y
}

// CHECK-LABEL: @double_matmul_goes_to_the_vendor
// CHECK:      mlc.extern "aten.mm.default"(%a, %b) {{.*}} vendor : f64[64, 64]
// CHECK-NOT:  graph.matmul
mlc.func @double_matmul_goes_to_the_vendor(%a: f64[64, 64], %b: f64[64, 64]) {
  %y = graph.matmul %a, %b : f64[64, 64]
  mlc.return %y
}

// CHECK-LABEL: @vector_product_is_a_reduction
// CHECK:      mlc.map mul
// CHECK:      graph.reduce sum
// CHECK-NOT:  graph.matmul
mlc.func @vector_product_is_a_reduction(%a: f16[1, 64], %b: f16[64, 64]) {
  %y = graph.matmul %a, %b : f16[1, 64]
  mlc.return %y
}

// CHECK-LABEL: @double_convolution
// CHECK:      mlc.extern "aten.convolution.default"(%x, %w) {{.*}} vendor
mlc.func @double_convolution(%x: f64[1, 8, 10, 10], %w: f64[16, 8, 3, 3]) {
  %y = graph.convolution %x, %w stride [1, 1] padding [1, 1] dilation [1, 1] : f64[1, 16, 10, 10]
  mlc.return %y
}

// CHECK-LABEL: @plain_double_attention
// CHECK:      mlc.extern "aten.scaled_dot_product_attention.default"{{.*}} vendor
mlc.func @plain_double_attention(%x: f64[1, 2, 16, 8]) {
  %y = graph.attention %x, %x, %x zero_masked_rows : f64[1, 2, 16, 8] (%score: f64) {
    mlc.return %score
  }
  mlc.return %y
}

// The vendor's attention cannot modify scores in this way.
// CHECK-LABEL: @capped_double_attention
// CHECK:      "aten.bmm.default"
// CHECK:      mlc.map tanh
// CHECK:      graph.reduce max
// CHECK:      "aten.bmm.default"
mlc.func @capped_double_attention(%x: f64[1, 2, 16, 8]) {
  %y = graph.attention %x, %x, %x zero_masked_rows : f64[1, 2, 16, 8] (%score: f64) {
    %capped = mlc.map tanh(%score) : f64
    mlc.return %capped
  }
  mlc.return %y
}

// RUN: mlc-opt %s -p raise-attention | filecheck %s

// CHECK-LABEL: @with_a_bias
// CHECK-NOT:  graph.matmul
// CHECK:      graph.attention %q, %{{.*}}, %v with(%{{.*}}) : f16[2, 64, 32]
// CHECK:        mlc.map add
// CHECK-NEXT:   mlc.return
// CHECK-NOT:  graph.matmul
mlc.func @with_a_bias(%q: f16[2, 64, 32], %kt: f16[2, 32, 64], %v: f16[2, 64, 32], %bias: f16[64, 64]) {
  %scores = graph.matmul %q, %kt : f16[2, 64, 64]
  %biased = mlc.map add(%scores, %bias) : f16[2, 64, 64]
  %top = graph.reduce max %biased over [2] : f16[2, 64, 1]
  %shifted = mlc.map sub(%biased, %top) : f16[2, 64, 64]
  %powers = mlc.map exp(%shifted) : f16[2, 64, 64]
  %total = graph.reduce sum %powers over [2] : f16[2, 64, 1]
  %weights = mlc.map div(%powers, %total) : f16[2, 64, 64]
  %y = graph.matmul %weights, %v : f16[2, 64, 32]
  mlc.return %y
}

// CHECK-LABEL: @weights_are_a_result
// CHECK-NOT:  graph.attention
// CHECK:      graph.matmul %weights, %v
mlc.func @weights_are_a_result(%q: f16[2, 64, 32], %kt: f16[2, 32, 64], %v: f16[2, 64, 32], %bias: f16[64, 64]) {
  %scores = graph.matmul %q, %kt : f16[2, 64, 64]
  %top = graph.reduce max %scores over [2] : f16[2, 64, 1]
  %shifted = mlc.map sub(%scores, %top) : f16[2, 64, 64]
  %powers = mlc.map exp(%shifted) : f16[2, 64, 64]
  %total = graph.reduce sum %powers over [2] : f16[2, 64, 1]
  %weights = mlc.map div(%powers, %total) : f16[2, 64, 64]
  %y = graph.matmul %weights, %v : f16[2, 64, 32]
  mlc.return %y, %weights
}

// CHECK-LABEL: @softmax_over_queries
// CHECK-NOT:  graph.attention
// CHECK:      graph.matmul %weights, %v
mlc.func @softmax_over_queries(%q: f16[2, 64, 32], %kt: f16[2, 32, 64], %v: f16[2, 64, 32], %bias: f16[64, 64]) {
  %scores = graph.matmul %q, %kt : f16[2, 64, 64]
  %top = graph.reduce max %scores over [1] : f16[2, 1, 64]
  %shifted = mlc.map sub(%scores, %top) : f16[2, 64, 64]
  %powers = mlc.map exp(%shifted) : f16[2, 64, 64]
  %total = graph.reduce sum %powers over [1] : f16[2, 1, 64]
  %weights = mlc.map div(%powers, %total) : f16[2, 64, 64]
  %y = graph.matmul %weights, %v : f16[2, 64, 32]
  mlc.return %y
}

// CHECK-LABEL: @no_kernel_for_f64
// CHECK-NOT:  graph.attention
// CHECK:      graph.matmul %weights, %v
mlc.func @no_kernel_for_f64(%q: f64[2, 64, 32], %kt: f64[2, 32, 64], %v: f64[2, 64, 32], %bias: f64[64, 64]) {
  %scores = graph.matmul %q, %kt : f64[2, 64, 64]
  %top = graph.reduce max %scores over [2] : f64[2, 64, 1]
  %shifted = mlc.map sub(%scores, %top) : f64[2, 64, 64]
  %powers = mlc.map exp(%shifted) : f64[2, 64, 64]
  %total = graph.reduce sum %powers over [2] : f64[2, 64, 1]
  %weights = mlc.map div(%powers, %total) : f64[2, 64, 64]
  %y = graph.matmul %weights, %v : f64[2, 64, 32]
  mlc.return %y
}

// RUN: mlc-opt %s -p lower-convolutions | filecheck %s

// CHECK-LABEL: @dense
// CHECK-NOT:  graph.convolution
// CHECK:      graph.matmul {{.*}} patches {filter = [3, 3], stride = [2, 2], padding = [1, 1], dilation = [1, 1]} : f16[64, 128]
mlc.func @dense(%x: f16[1, 64, 16, 16], %w: f16[128, 64, 3, 3]) {
  %y = graph.convolution %x, %w stride [2, 2] padding [1, 1] dilation [1, 1] : f16[1, 128, 8, 8]
  mlc.return %y
}

// CHECK-LABEL: @pointwise_is_a_plain_matmul
// CHECK:      graph.matmul %{{\w+}}, %{{\w+}} : f16[256, 128]
mlc.func @pointwise_is_a_plain_matmul(%x: f16[1, 64, 16, 16], %w: f16[128, 64, 1, 1]) {
  %y = graph.convolution %x, %w stride [1, 1] padding [0, 0] dilation [1, 1] : f16[1, 128, 16, 16]
  mlc.return %y
}

// CHECK-LABEL: @depthwise_is_a_reduction
// CHECK-NOT:  graph.matmul
// CHECK:      graph.reduce sum
mlc.func @depthwise_is_a_reduction(%x: f16[1, 32, 8, 8], %w: f16[32, 1, 3, 3]) {
  %y = graph.convolution %x, %w stride [1, 1] padding [1, 1] dilation [1, 1] groups 32 : f16[1, 32, 8, 8]
  mlc.return %y
}

// CHECK-LABEL: @no_kernel_for_f64
// CHECK:      graph.convolution %x, %w
mlc.func @no_kernel_for_f64(%x: f64[1, 64, 8, 8], %w: f64[64, 64, 3, 3]) {
  %y = graph.convolution %x, %w stride [1, 1] padding [1, 1] dilation [1, 1] : f64[1, 64, 8, 8]
  mlc.return %y
}

// CHECK-LABEL: @groups_are_a_batch
// CHECK:      graph.matmul %{{\w+}}, %{{\w+}} : f16[4, 16, 128, 32]
mlc.func @groups_are_a_batch(%x: f16[8, 128, 16, 16], %w: f16[128, 32, 3, 3]) {
  %y = graph.convolution %x, %w stride [1, 1] padding [1, 1] dilation [1, 1] groups 4 : f16[8, 128, 16, 16]
  mlc.return %y
}

// CHECK-LABEL: @large_with_narrow_groups_stays
// CHECK:      graph.convolution %x, %w
mlc.func @large_with_narrow_groups_stays(%x: f16[64, 128, 56, 56], %w: f16[128, 4, 3, 3]) {
  %y = graph.convolution %x, %w stride [1, 1] padding [1, 1] dilation [1, 1] groups 32 : f16[64, 128, 56, 56]
  mlc.return %y
}

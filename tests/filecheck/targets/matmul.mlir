// RUN: mlc-opt %s -t cuda | filecheck %s --check-prefixes CUDA,HOST
// RUN: mlc-opt %s -t triton | filecheck %s --check-prefixes TRITON,HOST

mlc.func @main(%x: f16[256, 128], %w: f16[128, 256] weight "w") {
  %product = graph.matmul %x, %w : f16[256, 256]
  %y = mlc.map tanh(%product) : f16[256, 256]
  mlc.return %y
}

// CUDA: #include "matmul.cuh"
// CUDA: tanh(

// TRITON: tl.dot(
// TRITON: tanh(

// HOST:     # main.py
// HOST:     Launch('
// HOST-NOT: Launch('

// RUN: mlc-opt %s -t cuda | filecheck %s --check-prefixes CUDA,HOST
// RUN: mlc-opt %s -t triton | filecheck %s --check-prefixes TRITON,HOST

mlc.func @main(%x: f16[2, 256, 64]) {
  %y = graph.attention %x, %x, %x scale 0.125 causal : f16[2, 256, 64] (%score: f32) {
    %capped = mlc.map tanh(%score) : f32
    mlc.return %capped
  }
  mlc.return %y
}

// CUDA: #include "attention.cuh"
// CUDA: tanh(

// TRITON: tl.dot(
// TRITON: tanh(
// TRITON: tl.dot(

// HOST:     # main.py
// HOST:     Launch('
// HOST-NOT: Launch('

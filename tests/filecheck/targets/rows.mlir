// RUN: mlc-opt %s -t cuda | filecheck %s --check-prefixes CUDA,HOST
// RUN: mlc-opt %s -t triton | filecheck %s --check-prefixes TRITON,HOST

mlc.symbol s0 hint 64
mlc.func @main(%x: f16[s0, 1024]) {
  %powers = mlc.map exp(%x) : f32[s0, 1024]
  %total = graph.reduce sum %powers over [1] : f32[s0, 1]
  mlc.return %total
}

// CUDA: // [[KERNEL:\w+]].cu
// CUDA: __global__
// CUDA: exp(

// TRITON: # [[KERNEL:\w+]].py
// TRITON: @triton.jit
// TRITON: tl.load(
// TRITON: tl.store(

// HOST: # main.py
// HOST: Launch('[[KERNEL]]'
// HOST: def main(
// HOST: s0 = arg0.size(0)

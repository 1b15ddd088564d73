// RUN: mlc-opt %s --split-input-file --verify-diagnostics -p tile | filecheck %s

// CHECK: @k needs a schedule with tile = {m = ..., n = ...}; run schedule before tile
fused.kernel @k(%x: f32[8]) -> (%out: f32[8]) over [m < 1, n < 8] {
  %v = fused.load %x[n] : f32
  fused.store %out[n] = %v
}

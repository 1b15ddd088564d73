// RUN: mlc-opt %s --split-input-file --verify-diagnostics -t cuda | filecheck %s

// CHECK: the schedule of @k is not valid: unknown entry 'vectr'; did you mean 'vector'?
fused.kernel @k(%x: f32[8]) -> (%out: f32[8]) over [m < 1, n < 8]
    schedule {tile = {m = 1, n = 8}, vectr = 4} {
  %v = fused.load %x[n] : f32
  fused.store %out[n] = %v
}
mlc.func @main(%x: f32[8]) {
  %y = fused.call @k(%x) : f32[8]
  mlc.return
}

// RUN: mlc-opt %s -p schedule | filecheck %s

// CHECK-LABEL: fused.kernel @rows
// CHECK-NEXT: schedule {tile = {m = {{[0-9]+}}, n = {{[0-9]+}}}
fused.kernel @rows(%x: f32[4096]) -> (%out: f32[64]) over [m < 64, n < 64] {
  %value = fused.load %x[64*m + n] : f32
  %total = fused.reduce sum %value : f32
  fused.store %out[m] = %total
}

// CHECK-LABEL: fused.kernel @product
// CHECK-NEXT: schedule {tile = {m = {{[0-9]+}}, n = {{[0-9]+}}, k = {{[0-9]+}}}
fused.kernel @product(%x: f16[65536]) -> (%out: f32[65536]) over [m < 256, n < 256] {
  %a = mlc.strided %x : f16[256, 256]
  %y = fused.matmul %a, %a : f32
  fused.store %out[256*m + n] = %y
}

// CHECK-LABEL: fused.kernel @by_hand
// CHECK-NEXT: schedule {tile = {m = 2, n = 16}} {
fused.kernel @by_hand(%x: f32[4096]) -> (%out: f32[4096])
    over [m < 64, n < 64] schedule {tile = {m = 2, n = 16}} {
  %value = fused.load %x[64*m + n] : f32
  fused.store %out[64*m + n] = %value
}

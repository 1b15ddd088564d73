// RUN: mlc-opt %s -p alternate | filecheck %s

// CHECK-LABEL: fused.kernel @first
// CHECK-NEXT: schedule {tile = {m = 1, n = 256}} {
fused.kernel @first(%x: f32[8388608]) -> (%out: f32[8388608])
    over [m < 1, n < 8388608] schedule {tile = {m = 1, n = 256}} {
  %value = fused.load %x[n] : f32
  fused.store %out[n] = %value
}

// CHECK-LABEL: fused.kernel @second
// CHECK-NEXT: schedule {tile = {m = 1, n = 256}, backwards = true} {
fused.kernel @second(%x: f32[8388608]) -> (%out: f32[8388608])
    over [m < 1, n < 8388608] schedule {tile = {m = 1, n = 256}} {
  %value = fused.load %x[n] : f32
  fused.store %out[n] = %value
}

// CHECK-LABEL: fused.kernel @third
// CHECK-NEXT: schedule {tile = {m = 1, n = 256}} {
fused.kernel @third(%x: f32[8388608]) -> (%out: f32[1024])
    over [m < 1, n < 1024] schedule {tile = {m = 1, n = 256}} {
  %value = fused.load %x[8192*n] : f32
  fused.store %out[n] = %value
}

// CHECK-LABEL: fused.kernel @small
// CHECK-NEXT: schedule {tile = {m = 1, n = 256}} {
fused.kernel @small(%x: f32[1024]) -> (%out: f32[1024])
    over [m < 1, n < 1024] schedule {tile = {m = 1, n = 256}} {
  %value = fused.load %x[n] : f32
  fused.store %out[n] = %value
}

mlc.func @main(%x: f32[8388608]) {
  %a = fused.call @first(%x) : f32[8388608]
  %b = fused.call @second(%a) : f32[8388608]
  %c = fused.call @third(%b) : f32[1024]
  %d = fused.call @small(%c) : f32[1024]
  mlc.return %d
}

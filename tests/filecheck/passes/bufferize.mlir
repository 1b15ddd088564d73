// RUN: mlc-opt %s -p bufferize | filecheck %s

tiled.kernel @copy(%x: f32[256]) -> (%out: f32[256])
    over [m < 4, n < 64] schedule {tile = {m = 1, n = 32}} {
  %value = tiled.load %x[64*m + n] : f32[1, 32]
  tiled.store %out[64*m + n] = %value
}

// CHECK-LABEL: @a_result_is_allocated
// CHECK:      %[[RESULT:\w+]] = host.alloc : f32[4, 64]
// CHECK-NEXT: host.launch @copy(%x, %[[RESULT]]) blocks 8
// CHECK-NEXT: mlc.return %[[RESULT]]
mlc.func @a_result_is_allocated(%x: f32[4, 64]) {
  %y = fused.call @copy(%x) : f32[4, 64]
  mlc.return %y
}

// CHECK-LABEL: @an_update_in_place_is_not
// CHECK-NOT:  host.alloc
// CHECK:      host.launch @copy(%x, %state) blocks 8
// CHECK-NEXT: mlc.return %state
mlc.func @an_update_in_place_is_not(%x: f32[4, 64], %state: f32[4, 64]) {
  %y = fused.call @copy(%x, %state) : f32[4, 64]
  mlc.return %y
}

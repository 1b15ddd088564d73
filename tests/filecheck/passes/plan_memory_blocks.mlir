// RUN: mlc-opt %s -p plan-memory | filecheck %s

tiled.kernel @copy(%x: f32[256]) -> (%out: f32[256])
    over [m < 4, n < 64] schedule {tile = {m = 1, n = 32}} {
  %value = tiled.load %x[64*m + n] : f32[1, 32]
  tiled.store %out[64*m + n] = %value
}

// What a launch writes goes straight into the block. An argument has to be copied.
// CHECK-LABEL: @joins
// CHECK:       %[[BLOCK:.*]] = host.alloc : f32[512]
// CHECK-NEXT:  %[[A:.*]] = mlc.strided %[[BLOCK]] offset 256 : f32[256]
// CHECK-NEXT:  host.launch @copy(%x, %[[A]])
// CHECK-NEXT:  %[[FIRST:.*]] = mlc.strided %[[BLOCK]] : f32[256]
// CHECK-NEXT:  "aten.copy_.default"(%[[FIRST]], %x)
// CHECK-NEXT:  mlc.return %[[BLOCK]]
mlc.func @joins(%x: f32[256]) {
  %a = host.alloc : f32[256]
  host.launch @copy(%x, %a) blocks 8
  %block = mlc.extern "aten.cat.default"(%x, %a) args [[{operand = 0}, {operand = 1}]] vendor : f32[512]
  mlc.return %block
}

// A row that is only read stays in the block. One that is written or returned is still a copy.
// CHECK-LABEL: @takes_apart
// CHECK:       mlc.strided %block offset 256 : f32[256]
// CHECK-NEXT:  %written = mlc.extern "aten.slice_copy.Tensor"
// CHECK-NEXT:  %returned = mlc.extern "aten.slice_copy.Tensor"
mlc.func @takes_apart(%block: f32[512]) {
  %read = mlc.extern "aten.slice_copy.Tensor"(%block) args [{operand = 0}, 0, 256, 512] vendor : f32[256]
  %written = mlc.extern "aten.slice_copy.Tensor"(%block) args [{operand = 0}, 0, 0, 256] vendor : f32[256]
  %returned = mlc.extern "aten.slice_copy.Tensor"(%block) args [{operand = 0}, 0, 0, 256] vendor : f32[256]
  host.launch @copy(%read, %written) blocks 8
  mlc.return %returned
}

// RUN: mlc-opt %s -p plan-memory | filecheck %s

tiled.kernel @copy(%x: f32[256]) -> (%out: f32[256])
    over [m < 4, n < 64] schedule {tile = {m = 1, n = 32}} {
  %value = tiled.load %x[64*m + n] : f32[1, 32]
  tiled.store %out[64*m + n] = %value
}

// Buffers that are live together do not overlap, and a result stays out of the arena.
// CHECK-LABEL: @dead_buffers_are_reused
// CHECK: host.temporary at 0 :
// CHECK: host.temporary at 1024 :
// CHECK: host.temporary at 0 :
// CHECK: %y = host.alloc
mlc.func @dead_buffers_are_reused(%x: f32[256]) {
  %a = host.alloc : f32[256]
  host.launch @copy(%x, %a) blocks 8
  %b = host.alloc : f32[256]
  host.launch @copy(%a, %b) blocks 8
  %c = host.alloc : f32[256]
  host.launch @copy(%b, %c) blocks 8
  %y = host.alloc : f32[256]
  host.launch @copy(%c, %y) blocks 8
  mlc.return %y
}

// CHECK-LABEL: @nothing_stays_in_the_arena_across_a_fallback
// CHECK-NOT: host.temporary
// CHECK:     mlc.return
mlc.func @nothing_stays_in_the_arena_across_a_fallback(%x: f32[256]) {
  %a = host.alloc : f32[256]
  host.launch @copy(%x, %a) blocks 8
  %sums = mlc.extern "aten.cumsum.default"(%x) args [{operand = 0}, 0] : f32[256]
  %y = host.alloc : f32[256]
  host.launch @copy(%a, %y) blocks 8
  mlc.return %y, %sums
}

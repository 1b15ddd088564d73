// RUN: mlc-opt %s -p simplify | filecheck %s --check-prefix SIMPLE
// RUN: mlc-opt %s -p simplify,fuse | filecheck %s --check-prefix FUSED

// FUSED:      fused.store {{.*}} checks [10] combine "sum"

// The zeros are filled in once, and are the result.
// FUSED-LABEL: @sums
// FUSED-NEXT: %x:
// FUSED-NEXT: %rows:
// FUSED-NEXT: %[[ZEROS:.*]] = fused.call
// FUSED-NEXT: %[[SUMS:.*]] = fused.call @scatter{{.*}}, %[[ZEROS]])
// FUSED-NEXT: mlc.return %[[SUMS]]
mlc.func @sums(%x: f32[6, 4], %rows: i64[6, 1]) {
  %zeros = mlc.constant 0.0 : f32[10, 4]
  %sums = graph.scatter %zeros[i0, d1] = %x with(%rows) combine "sum" : f32[10, 4]
  %y = graph.materialize %sums : f32[10, 4]
  mlc.return %y
}

// SIMPLE-LABEL: @write_through_a_view
// SIMPLE:      %[[NEW:.*]] = graph.scatter %cache[1, i0] = %x with(%at)
// SIMPLE-NEXT: graph.assign %cache = %[[NEW]]
mlc.func @write_through_a_view(%cache: f32[2, 9], %x: f32[3], %at: i64[3]) {
  %row = graph.view %cache[1, d0] : f32[9]
  %written = graph.scatter %row[i0] = %x with(%at) : f32[9]
  %new = graph.scatter %cache[1, d0] = %written : f32[2, 9]
  graph.assign %cache = %new
  mlc.return
}

// SIMPLE-LABEL: @gather_before_a_map
// SIMPLE:      graph.gather %x[d0, i0] with(%at) : f16[4, 1]
// SIMPLE-NEXT: mlc.map sub({{.*}}, %top) : f32[4, 1]
mlc.func @gather_before_a_map(%x: f16[4, 99], %top: f32[4, 1], %at: i64[4, 1]) {
  %shifted = mlc.map sub(%x, %top) : f32[4, 99]
  %y = graph.gather %shifted[d0, i0] with(%at) : f32[4, 1]
  mlc.return %y
}

// The narrower value is the one to have in memory.
// SIMPLE-LABEL: @gather_after_a_rounding
// SIMPLE:      mlc.map cast
// SIMPLE-NEXT: graph.gather
mlc.func @gather_after_a_rounding(%x: f32[4, 99], %at: i64[4, 1]) {
  %rounded = mlc.map cast(%x) : f16[4, 99]
  %y = graph.gather %rounded[d0, i0] with(%at) : f16[4, 1]
  mlc.return %y
}

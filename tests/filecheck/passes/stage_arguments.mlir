// RUN: mlc-opt %s -p 'stage-arguments{fewest=2}' | filecheck %s

fused.kernel @add(%a: f32[8], %b: f32[8]) -> (%out: f32[8]) over [m < 1, n < 8] {
  %0 = fused.load %a[n] : f32
  %1 = fused.load %b[n] : f32
  %2 = mlc.map add(%0, %1) : f32
  fused.store %out[n] = %2
}

// A weight stays where it is, and a copy would miss a write.
// CHECK-LABEL: mlc.func @main
// CHECK: %[[COPY:\w+]] = fused.call @stage_1(%mask)
// CHECK-NEXT: fused.call @add(%[[COPY]], %gain)
// CHECK-NEXT: fused.call @add(%[[COPY]], %state)
// CHECK-NEXT: fused.call @add(%{{\w+}}, %gain, %state)
mlc.func @main(%mask: f32[8], %gain: f32[8] weight "gain", %state: f32[8]) {
  %0 = fused.call @add(%mask, %gain) : f32[8]
  %1 = fused.call @add(%mask, %state) : f32[8]
  %2 = fused.call @add(%1, %gain, %state) : f32[8]
  mlc.return %0
}

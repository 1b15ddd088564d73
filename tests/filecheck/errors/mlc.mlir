// RUN: mlc-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: mlc.mlir:5:3: mlc.map: unknown function 'expp'; did you mean 'exp'?
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.map expp(%x) : f32[4, 6]
  mlc.return
}

// -----

// CHECK: mlc.map: add takes 2 operands
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.map add(%x) : f32[4, 6]
  mlc.return
}

// -----

// CHECK: mlc.map: f32[4, 6] does not broadcast to [4, 5]
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.map exp(%x) : f32[4, 5]
  mlc.return
}

// -----

// CHECK: mlc.map: add cannot mix these types; add a cast
mlc.func @main(%x: f32[4, 6], %i: i64) {
  %y = mlc.map add(%x, %i) : f32[4, 6]
  mlc.return
}

// -----

// CHECK: mlc.constant: 0.5 is not an integer
mlc.func @main() {
  %y = mlc.constant 0.5 : i32
  mlc.return
}

// -----

// CHECK: mlc.index: 'd1' is neither an index here nor an mlc.symbol
mlc.func @main() {
  %y = mlc.index d1 : i64[4]
  mlc.return
}

// -----

// CHECK: mlc.func: 's0' is neither an index here nor an mlc.symbol
mlc.func @main(%x: f32[s0]) {
  mlc.return
}

// -----

// CHECK: mlc.func: must end with mlc.return
mlc.func @main() {
  %y = mlc.constant 0 : i32
}

// -----

// CHECK: mlc.func: 'main' is defined twice
mlc.func @main() {
  mlc.return
}
mlc.func @main() {
  mlc.return
}

// -----

// CHECK: mlc.func: its name must be an ASCII identifier
mlc.func @"two words"() {
  mlc.return
}

// -----

// CHECK: mlc.symbol: the hint is out of range
mlc.symbol s0 hint 8 highest 4

// -----

// CHECK: mlc.config: 'arch' cannot be "hopper"
mlc.config arch "hopper"

// -----

// CHECK: mlc.constant: cannot stand in builtin.module
%y = mlc.constant 0 : i32

// -----

// CHECK: mlc.strided: cannot change the dtype
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.strided %x : f16[4]
  mlc.return
}

// -----

// CHECK: mlc.extern: has no operand 1
mlc.func @main(%x: f32[4, 6]) {
  %y = mlc.extern "aten.erfinv.default"(%x) args [{operand = 1}] : f32[4, 6]
  mlc.return
}

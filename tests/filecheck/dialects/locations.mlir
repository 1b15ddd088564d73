// RUN: mlc-opt %s --print-debuginfo | mlc-opt --print-debuginfo | filecheck %s
// RUN: mlc-opt %s --until host --print-debuginfo | filecheck %s

// The model's source line survives printing, and every pass.
mlc.func @main(%x: f32[8]) {
  // CHECK: mlc.map exp({{.*}} loc("model.py":12:0)
  %y = mlc.map exp(%x) : f32[8] loc("model.py":12:0)
  mlc.return %y
}

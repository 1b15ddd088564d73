// A softmax over rows of 1000 halves, for any number of rows.
mlc.symbol s0 hint 8
mlc.func @main(%x: f16[s0, 1000]) {
  %top = graph.reduce max %x over [1] : f32[s0, 1]
  %shifted = mlc.map sub(%x, %top) : f32[s0, 1000]
  %powers = mlc.map exp(%shifted) : f32[s0, 1000]
  %total = graph.reduce sum %powers over [1] : f32[s0, 1]
  %y = mlc.map div(%powers, %total) : f16[s0, 1000]
  mlc.return %y
}

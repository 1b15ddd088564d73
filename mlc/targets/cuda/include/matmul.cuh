// The main loop of a matmul. Blocks are persistent: each takes tile after tile.
//
// `S` is the schedule. A tile has S::ROWS rows, and S::COLUMNS columns of each of S::GROUPS right
// operands. Its rows are divided among the consumers, unless S::PINGPONG is set: then each consumer
// owns whole tiles, and runs its epilogue while the other one multiplies. The S::CLUSTER blocks of
// a cluster work on the same columns, and each loads a part of them for all.
#pragma once

#include "pipeline.cuh"

namespace mlc {

// `operand(which, batch)` gives the left operand (0) or a right one (1, 2, ...) as a Matrix.
template <class S, class Operand, class Fetch, class Finish>
DEVICE void matmul(u32 batches, u32 rows, u32 columns, u32 depth, Operand operand, Fetch fetch, Finish finish) {
  constexpr int WIDTH = S::GROUPS * S::COLUMNS, SHARERS = S::PINGPONG ? 1 : S::CONSUMERS;
  constexpr int SLABS = S::ROWS / 64 / SHARERS, DEPTH = ROW_ELEMENTS;
  constexpr int A_BYTES = S::ROWS * ROW_BYTES, BYTES = A_BYTES + WIDTH * ROW_BYTES;
  constexpr int BLOCK_BYTES = 64 * ROW_BYTES;
  using Accumulators = float[SLABS][WIDTH / 2];
  using Product = Wgmma<typename S::T, S::GROUPS * S::COLUMNS, S::A_TRANSPOSED, S::B_TRANSPOSED>;

  u32 staging = shared_base() + S::STAGES * BYTES;
  Ring<S::STAGES, BYTES, S::CLUSTER> ring{shared_base(), staging + S::CONSUMERS * 8192};
  u32 steps = (depth + DEPTH - 1) / DEPTH, rank = block_index() % S::CLUSTER;
  u32 down = (rows + S::ROWS * S::CLUSTER - 1) / (S::ROWS * S::CLUSTER);
  u32 across = (columns + S::COLUMNS - 1) / S::COLUMNS, tiles = batches * down * across;
  u32 first = block_index() / S::CLUSTER, stride = block_count() / S::CLUSTER;

  // Tiles go row by row through panels of S::PANEL columns, whose right operands stay in L2.
  struct Corner { u32 batch, m, n; };
  auto corner = [&](u32 tile) INLINE {
    u32 rest = tile % (down * across), start = rest / (down * S::PANEL) * S::PANEL;
    u32 width = across - start < S::PANEL ? across - start : S::PANEL;
    rest -= start * down;
    return Corner{tile / (down * across), (rest / width * S::CLUSTER + rank) * S::ROWS,
                  (start + rest % width) * S::COLUMNS};
  };

  // Calls `visit(matrix, offset in the slot, inner, outer)` for this block's boxes of the right operands.
  auto right_boxes = [&](Corner at, int k, auto visit) INLINE {
    UNROLL for (int group = 0; group < S::GROUPS; ++group) {
      auto b = operand(1 + group, at.batch);
      u32 offset = A_BYTES + group * S::COLUMNS * ROW_BYTES;
      u32 part = rank * ((S::B_TRANSPOSED ? DEPTH : S::COLUMNS) / S::CLUSTER);
      if constexpr (S::B_TRANSPOSED) {
        UNROLL for (int n = 0; n < S::COLUMNS; n += 64) visit(b, offset + (n + part) * ROW_BYTES, at.n + n, k + part);
      } else {
        visit(b, offset + part * ROW_BYTES, k, at.n + part);
      }
    }
  };

  auto setup = [&]() INLINE {
    UNROLL for (int which = 0; which <= S::GROUPS; ++which) prefetch_tensor_map(operand(which, 0).map);
    ring.initialize(4 * SHARERS);
  };

  auto produce = [&]() INLINE {
    // Right operands are mostly weights, which can be on their way while the previous kernel runs.
    for (u32 step = 0; step < steps && step < S::PREFETCH; ++step)
      right_boxes(corner(first), step * DEPTH, [](auto b, u32, int inner, int outer) INLINE { b.prefetch(inner, outer); });
    wait_for_previous_kernel();
    for (u32 tile = first; tile < tiles; tile += stride) {
      Corner at = corner(tile);
      auto a = operand(0, at.batch);
      NO_UNROLL for (u32 k = 0; k < steps * DEPTH; k += DEPTH) {
        ring.fill(BYTES, [&](u32 slot, u32 barrier) INLINE {
          if constexpr (S::A_TRANSPOSED) {
            UNROLL for (int m = 0; m < S::ROWS; m += 64) a.load(slot + m * ROW_BYTES, barrier, at.m + m, k);
          } else {
            a.load(slot, barrier, k, at.m);
          }
          right_boxes(at, k, [&](auto b, u32 offset, int inner, int outer) INLINE {
            b.template load<S::CLUSTER>(slot + offset, barrier, inner, outer);
          });
        });
      }
    }
    // A block must outlive the other blocks' arrivals at its barriers.
    if constexpr (S::CLUSTER > 1)
      for (int stage = 0; stage < S::STAGES; ++stage, ring.advance()) ring.wait_until_empty();
  };

  auto consume = [&](int consumer) INLINE {
    u32 own_rows = S::PINGPONG ? 0 : consumer * SLABS * 64;
    if (S::PINGPONG && consumer) ring.skip(steps);
    for (u32 tile = first + S::PINGPONG * consumer * stride; tile < tiles; tile += stride << S::PINGPONG) {
      Corner at = corner(tile);
      auto epilogue = make_epilogue<SLABS, S::GROUPS, S::COLUMNS>(
          [&](u32 m, u32 n) INLINE { return fetch(at.batch, m, n); },
          [&](u32 m, u32 n, auto& fetched, auto& values) INLINE { finish(at.batch, m, n, fetched, values); },
          at.m + own_rows, at.n);
      epilogue.start();
      if (S::PINGPONG && tile != first) sync_named(1 + consumer, 256);

      Accumulators accumulators;
      auto previous = ring;
      NO_UNROLL for (u32 step = 0; step < steps; ++step) {
        auto taken = ring.take();
        u64 a = descriptor(taken.slot() + own_rows * ROW_BYTES, BLOCK_BYTES);
        u64 b = descriptor(taken.slot() + A_BYTES, BLOCK_BYTES);
        wgmma_fence();
        UNROLL for (int k = 0; k < DEPTH; k += 16) {
          int a_bytes = k * (S::A_TRANSPOSED ? ROW_BYTES : 2), b_bytes = k * (S::B_TRANSPOSED ? ROW_BYTES : 2);
          UNROLL for (int slab = 0; slab < SLABS; ++slab)
            Product::run(accumulators[slab], a + (slab * BLOCK_BYTES + a_bytes) / 16, b + b_bytes / 16, step || k);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step) previous.release();
        previous = taken;
      }
      if (S::PINGPONG && tile + stride < tiles) arrive_named(2 - consumer, 256);
      wgmma_wait<0>();
      pin(accumulators);
      if (steps) previous.release();
      if (S::PINGPONG) ring.skip(steps);
      epilogue.run(accumulators, staging);
    }
  };

  specialize_warps<S::CONSUMERS, S::REGISTERS, S::CLUSTER>(setup, produce, consume);
}

}  // namespace mlc

// The main loop of an fp32 matmul or convolution, by the method of `pieces.cuh`. One consumer
// splits while the other multiplies.
#pragma once

#include "pieces.cuh"

namespace mlc {

// A step's 64 channels of floats take two boxes.
template <class Patches, int ROWS> struct FloatPatches : Patches {
  DEVICE void load(u32 destination, const TensorMap* map, u32 barrier, u32 m, u32 tap, int channel) const {
    EACH(2, 1) Patches::load(destination + i * ROWS * ROW_BYTES, map, barrier, m, tap, channel + 32 * i);
  }
};

template <class S, class Patches, class Operand, class Fetch, class Finish>
DEVICE void matmul(u32 batches, u32 rows, u32 columns, u32 depth, Patches patches, Operand operand,
                   Fetch fetch, Finish finish) {
  using Tiles = MatmulTiles<S, FloatPatches<Patches, S::ROWS>, Operand>;
  using Left = typename Tiles::Left;
  using Right = typename Tiles::Right;
  using Piece = OperandTile<bf16, S::COLUMNS, S::DEPTH, S::B_TRANSPOSED>;
  constexpr int PLANE_BYTES = S::GROUPS * Piece::BYTES;
  u32 pieces = shared_base() + S::STAGES * Tiles::BYTES, staging = pieces + 2 * 3 * PLANE_BYTES;
  Tiles tiles(batches, rows, columns, depth, {patches}, operand, staging + S::STAGING_BYTES);
  Ring<2, 3 * PLANE_BYTES> planes{pieces, tiles.ring.barriers + tiles.ring.BARRIER_BYTES};

  auto set_up = [&]() INLINE {
    tiles.set_up(4 * S::CONSUMERS + SPLITTERS / 32);
    planes.initialize(4 * S::CONSUMERS, SPLITTERS / 32);
  };

  auto split = [&]() INLINE {
    constexpr u32 RUNS = S::COLUMNS * S::DEPTH / 16;
    for (u32 tile = tiles.first; tile < tiles.count; tile += tiles.stride) {
      NO_UNROLL for (u32 step = 0; step < tiles.steps; ++step) {
        split_right<PLANE_BYTES>(tiles.ring, planes, S::GROUPS * RUNS, [&](u32 run, u32& from, u32& to) INLINE {
          u32 group = run / RUNS, outer = run % Right::OUTER, inner = run % RUNS / Right::OUTER * 16;
          from += Left::BYTES + group * Right::BYTES + Right::offset(outer, inner);
          to += group * Piece::BYTES + Piece::offset(outer, inner);
        });
      }
    }
  };

  auto consume = [&](int consumer) INLINE {
    u32 row = 64 * consumer + first_row<!S::A_TRANSPOSED>();
    Turns<S::CONSUMERS> turns(consumer);
    for (u32 tile = tiles.first; tile < tiles.count; tile += tiles.stride) {
      tiles.template compute<1, !S::A_TRANSPOSED>(tile, 64 * consumer, staging, fetch, finish, [&](auto& accumulators) INLINE {
        PieceProducts<S::GROUPS * S::COLUMNS, S::B_TRANSPOSED, PLANE_BYTES> products;
        UNROLL for (float& sum : accumulators[0]) sum = 0;
        NO_UNROLL for (u32 step = 0; step < tiles.steps; ++step) {
          auto taken = tiles.ring.take();
          u32 a[S::DEPTH / 16][3][4];
          EACH(S::DEPTH / 16, 1) split_left<Left, S::A_TRANSPOSED>(taken.slot(), row, 16 * i, a[i]);
          sync_warp();
          taken.release();
          auto right = planes.take();
          pin(a), products.pin_sums();
          turns.wait();
          wgmma_fence();
          UNROLL for (int k = 0; k < S::DEPTH; k += 16)
            products.start(a[k / 16], descriptor(right.slot(), 64 * ROW_BYTES) + Piece::step(k), k);
          wgmma_commit();
          turns.pass();
          wgmma_wait<0>();
          pin(a), products.pin_sums();
          right.release();
          EACH(1, S::GROUPS * S::COLUMNS / 2) accumulators[0][j] += products[j];
        }
      });
    }
    turns.end();
  };

  specialize_warps<S::CONSUMERS, S::REGISTERS, 1>(set_up, [&]() INLINE { tiles.produce(); }, consume, split);
  tiles.leave();
}

}  // namespace mlc

// The main loop of a matmul or a convolution whose operands the tensor cores take as they are.
//
// A tile's rows are divided among the consumers, unless S::PINGPONG is set: then each consumer
// owns whole tiles, and runs its epilogue while the other one multiplies.
#pragma once

#include "matmul_tiles.cuh"
#include "rounding.cuh"

namespace mlc {

template <class S, class Patches, class Operand, class Fetch, class Finish, class... Copies>
DEVICE void matmul(Order order, u32 batches, u32 rows, u32 columns, u32 depth, Patches patches, Operand operand,
                   Fetch fetch, Finish finish, Copies... copy) {
  using Tiles = MatmulTiles<S, Patches, Operand>;
  using Product = Wgmma<typename S::T, S::GROUPS * S::COLUMNS, S::A_TRANSPOSED, S::B_TRANSPOSED>;
  constexpr int SHARERS = S::PINGPONG ? 1 : S::CONSUMERS, SLABS = S::ROWS / 64 / SHARERS;
  constexpr int SLAB_BYTES = 64 * ROW_BYTES, PRODUCT_DEPTH = 32 / sizeof(typename S::T);
  u32 staging = shared_base() + S::STAGES * Tiles::BYTES;
  Tiles tiles(batches, rows, columns, depth, patches, operand, staging + S::STAGING_BYTES);

  auto consume = [&](int consumer) INLINE {
    auto ring = tiles.ring;
    u32 own_rows = S::PINGPONG ? 0 : consumer * SLABS * 64, stride = tiles.stride;
    if (S::PINGPONG && consumer) ring.skip(tiles.steps);
    for (u32 tile = tiles.first + S::PINGPONG * consumer * stride; tile < tiles.count; tile += stride << S::PINGPONG) {
      tiles.template compute<SLABS, false>(tile, own_rows, staging, fetch, finish, [&](auto& accumulators) INLINE {
        pin(accumulators);
        if (S::PINGPONG && tile != tiles.first) sync_named(1 + consumer, 256);
        auto previous = ring;
        // The tiles of these columns take turns to write out the rounded operands.
        auto at = tiles.corner(tile);
        u32 keepers = ceil_div(rows, S::ROWS), next_kept = ceil_div(at.m, S::ROWS);
        NO_UNROLL for (u32 step = 0; step < tiles.steps; ++step) {
          auto taken = ring.take();
          RoundedTile<S, Tiles::RIGHT_BYTES> rounded;
          if constexpr (S::ROUNDS) rounded.round(taken.slot() + Tiles::Left::BYTES);
          u64 a = descriptor(taken.slot() + own_rows * ROW_BYTES, SLAB_BYTES);
          u64 b = descriptor(taken.slot() + Tiles::Left::BYTES, SLAB_BYTES);
          wgmma_fence();
          UNROLL for (int k = 0; k < S::DEPTH; k += PRODUCT_DEPTH) {
            UNROLL for (int slab = 0; slab < SLABS; ++slab)
              Product::run(accumulators[slab], a + slab * SLAB_BYTES / 16 + Tiles::Left::step(k),
                           b + Tiles::Right::step(k), true);
          }
          wgmma_commit();
          wgmma_wait<1>();
          if (step) previous.release();
          previous = taken;
          if (step == next_kept) (rounded.keep(copy, at.n, (tiles.first_step + step) * S::DEPTH), ...), next_kept += keepers;
        }
        if (S::PINGPONG && tile + stride < tiles.count) arrive_named(2 - consumer, 256);
        wgmma_wait<0>();
        pin(accumulators);
        previous.release();
        if (S::PINGPONG) ring.skip(tiles.steps);
      });
    }
  };

  specialize_warps<S::CONSUMERS, S::REGISTERS, S::CLUSTER>(
      order, [&]() INLINE { tiles.set_up(4 * SHARERS); }, [&]() INLINE { tiles.produce(); }, consume, [] {});
  tiles.leave();
}

}  // namespace mlc

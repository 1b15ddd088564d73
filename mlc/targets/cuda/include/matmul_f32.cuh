// The main loop of an fp32 matmul, on the tensor cores and at fp32's accuracy.
//
// A float is exactly the sum of three bf16 pieces, which have its range of exponents. Six of the
// nine products of pieces matter. Consumers split the left operand in registers, and three more
// warps split the right one into shared memory. One consumer splits while the other multiplies.
//
// The tensor cores round their sums towards zero, so sums leave them after every step and are added
// in ordinary fp32. The five small products have an accumulator of their own. That keeps them from
// being rounded away, and it keeps infinities: their small pieces are NaN, and are dropped.
#pragma once

#include "matmul_tiles.cuh"

namespace mlc {

// `fmax` with its negative turns NaN into a number that an infinity swallows.
constexpr float LARGEST = 3.40282347e38f;

// Splits two floats into pairs of bf16. The first piece is cut off, so that it cannot overflow.
DEVICE void split_pair(float low, float high, u32& first, u32& second, u32& third) {
  first = upper_halves(bit_cast<u32>(low), bit_cast<u32>(high));
  low -= unpack_half<bf16>(first, 0), high -= unpack_half<bf16>(first, 1);
  second = pack_halves<bf16>(low, high);
  third = pack_halves<bf16>(low - unpack_half<bf16>(second, 0), high - unpack_half<bf16>(second, 1));
}

template <class S, class Operand, class Fetch, class Finish>
DEVICE void matmul(u32 batches, u32 rows, u32 columns, u32 depth, NoPatches patches, Operand operand,
                   Fetch fetch, Finish finish) {
  using Tiles = MatmulTiles<S, NoPatches, Operand>;
  using Left = typename Tiles::Left;
  using Right = typename Tiles::Right;
  using Piece = OperandTile<bf16, S::COLUMNS, S::DEPTH, S::B_TRANSPOSED>;
  using Product = Wgmma<bf16, S::GROUPS * S::COLUMNS, false, S::B_TRANSPOSED>;
  using Sums = float[S::GROUPS * S::COLUMNS / 2];
  constexpr int PLANE_BYTES = S::GROUPS * Piece::BYTES, SPLITTERS = 96;
  u32 pieces = shared_base() + S::STAGES * Tiles::BYTES, staging = pieces + 2 * 3 * PLANE_BYTES;
  Tiles tiles(batches, rows, columns, depth, patches, operand, staging + S::STAGING_BYTES);
  Ring<2, 3 * PLANE_BYTES> planes{pieces, tiles.ring.barriers + tiles.ring.BARRIER_BYTES};

  auto set_up = [&]() INLINE {
    tiles.set_up(4 * S::CONSUMERS + SPLITTERS / 32);
    planes.initialize(4 * S::CONSUMERS, SPLITTERS / 32);
  };

  auto split_right = [&]() INLINE {
    constexpr u32 ITEMS = S::COLUMNS * S::DEPTH / 16;
    for (u32 tile = tiles.first; tile < tiles.count; tile += tiles.stride) {
      NO_UNROLL for (u32 step = 0; step < tiles.steps; ++step) {
        auto taken = tiles.ring.take();
        planes.wait_until_empty();
        NO_UNROLL for (u32 item = thread_index() % 128 - 32; item < S::GROUPS * ITEMS; item += SPLITTERS) {
          u32 group = item / ITEMS, outer = item % Right::OUTER;
          u32 inner = item % ITEMS / Right::OUTER * 16;
          u32 from = taken.slot() + Left::BYTES + group * Right::BYTES + Right::offset(outer, inner);
          u32 to = planes.slot() + group * Piece::BYTES + Piece::offset(outer, inner);
          float v[4][4];
          EACH(4, 1) load_shared4(from ^ 16 * i, v[i][0], v[i][1], v[i][2], v[i][3]);
          UNROLL for (int half = 0; half < 2; ++half) {
            u32 words[3][4];
            EACH(2, 2) split_pair(v[2 * half + i][2 * j], v[2 * half + i][2 * j + 1],
                                  words[0][2 * i + j], words[1][2 * i + j], words[2][2 * i + j]);
            EACH(3, 1) {
              auto word = [&](int n) INLINE { return bit_cast<float>(words[i][n]); };
              store_shared4((to ^ 16 * half) + i * PLANE_BYTES, word(0), word(1), word(2), word(3));
            }
          }
        }
        fence_for_async_reads();
        sync_warp();
        taken.release();
        if (thread_index() % 32 == 0) barrier_arrive(planes.full());
        planes.advance();
      }
    }
  };

  auto consume = [&](int consumer) INLINE {
    u32 row = 64 * consumer + first_row<!S::A_TRANSPOSED>();
    Turns<S::CONSUMERS> turns(consumer);
    auto split_left = [&](u32 slot, int k, u32 (&a)[3][4]) INLINE {
      EACH(2, 2) {
        u32 m = row + 8 * j, column = k + 8 * i + thread_index() % 4 * 2;
        float low, high;
        if constexpr (S::A_TRANSPOSED) {
          low = bit_cast<float>(load_shared(slot + Left::offset(column, m)));
          high = bit_cast<float>(load_shared(slot + Left::offset(column + 1, m)));
        } else {
          load_shared2(slot + Left::offset(m, column), low, high);
        }
        split_pair(low, high, a[0][2 * i + j], a[1][2 * i + j], a[2][2 * i + j]);
      }
    };

    for (u32 tile = tiles.first; tile < tiles.count; tile += tiles.stride) {
      tiles.template compute<1, !S::A_TRANSPOSED>(tile, 64 * consumer, staging, fetch, finish, [&](auto& accumulators) INLINE {
        Sums leading, small;
        Sums& total = accumulators[0];
        UNROLL for (float& sum : total) sum = 0;
        NO_UNROLL for (u32 step = 0; step < tiles.steps; ++step) {
          auto taken = tiles.ring.take();
          u32 a[S::DEPTH / 16][3][4];
          EACH(S::DEPTH / 16, 1) split_left(taken.slot(), 16 * i, a[i]);
          sync_warp();
          taken.release();
          auto right = planes.take();
          pin(a), pin(leading), pin(small);
          turns.wait();
          wgmma_fence();
          UNROLL for (int k = 0; k < S::DEPTH; k += 16) {
            u64 b = descriptor(right.slot(), 64 * ROW_BYTES) + Piece::step(k);
            Product::run(leading, a[k / 16][0], b, k);
            EACH(3, 3) if (0 < i + j && i + j < 3) Product::run(small, a[k / 16][i], b + j * PLANE_BYTES / 16, k || i || j > 1);
          }
          wgmma_commit();
          turns.pass();
          wgmma_wait<0>();
          pin(a), pin(leading), pin(small);
          right.release();
          EACH(1, S::GROUPS * S::COLUMNS / 2) total[j] += leading[j] + fmax(small[j], -LARGEST);
        }
      });
    }
    turns.end();
  };

  specialize_warps<S::CONSUMERS, S::REGISTERS, 1>(set_up, [&]() INLINE { tiles.produce(); }, consume, split_right);
  tiles.leave();
}

}  // namespace mlc

// Rounds a matmul's right operands from floats to S::T, where they lie in shared memory.
//
// A row of 64 floats arrives as two halves, BYTES apart, and the rounded row replaces the first.
// The consumers do this for the next step while the tensor cores work on the last one.
#pragma once

#include "pipeline.cuh"

namespace mlc {

// Where the rounded operand is also written: a matrix with `rows` rows of `width`.
template <class T> struct Copy { T* start; u32 rows, width; };

template <class S, int BYTES> struct RoundedTile {
  static constexpr int THREADS = 128 * S::CONSUMERS, PIECES = BYTES / 16, OWN = ceil_div(PIECES, THREADS);
  u32 words[OWN][4];

  // Calls `visit(number, row)` for each of this thread's pieces. Eight neighbours share a row.
  template <class Visit> static DEVICE void for_pieces(Visit visit) {
    UNROLL for (int number = 0; number < OWN; ++number) {
      u32 piece = number * THREADS + thread_index() % THREADS;
      if ((number + 1) * THREADS <= PIECES || piece < PIECES) visit(number, piece / 8);
    }
  }

  DEVICE void round(u32 tile) {
    u32 piece = thread_index() % 8, half = piece / 4, swizzle = thread_index() / 8 % 8;
    for_pieces([&](int number, u32 row) INLINE {
      // The second half is read in the other order, so that the eight threads use all the banks.
      u32 from = tile + half * BYTES + row * ROW_BYTES, pairs[2][2];
      EACH(2, 1) {
        float a, b, c, d;
        load_shared4(from + 16 * ((piece % 4 * 2 + (i ^ half)) ^ swizzle), a, b, c, d);
        pairs[i][0] = pack_halves<typename S::T>(a, b), pairs[i][1] = pack_halves<typename S::T>(c, d);
      }
      EACH(2, 2) words[number][2 * i + j] = half ? pairs[1 - i][j] : pairs[i][j];
    });
    sync_warp();
    for_pieces([&](int number, u32 row) INLINE { store_words(tile + row * ROW_BYTES + 16 * (piece ^ swizzle), words[number]); });
    fence_for_async_reads();
    sync_named(3, THREADS);
  }

  // `copy(group)` gives a Copy. The tile starts at column `n` and depth `k`.
  template <class Copies> DEVICE void keep(Copies copy, u32 n, u32 k) const {
    for_pieces([&](int number, u32 row) INLINE {
      Copy<typename S::T> to = copy(row / S::COLUMNS);
      row %= S::COLUMNS;
      if (S::DIRECT) row = row / 32 * 32 + row / 2 % 4 * 8 + row % 32 / 8 * 2 + row % 2;  // As `load_woven` has it.
      u32 outer = S::B_TRANSPOSED ? k + row % 64 : n + row;
      u32 inner = (S::B_TRANSPOSED ? n + row / 64 * 64 : k) + thread_index() % 8 * 8;
      if (outer < to.rows && inner < to.width) store_global<16>(to.start + u64(outer) * to.width + inner, words[number]);
    });
  }
};

}  // namespace mlc

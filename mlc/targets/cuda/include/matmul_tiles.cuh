// Which tiles a block of a matmul takes, and the copies that bring in their operands.
//
// `S` is the schedule. A tile has S::ROWS rows, and S::COLUMNS columns of each of S::GROUPS right
// operands. Blocks are persistent: each takes tile after tile. A cluster is either S::CLUSTER
// blocks on the same columns, each of which loads a part of them for all, or S::SPLIT blocks that
// divide one tile's sum.
#pragma once

#include "epilogue.cuh"

namespace mlc {

// The left operand is a plain matrix.
struct NoPatches { static constexpr int TAPS = 1; static constexpr bool IS_IMAGE = false; };

// The left operand is an image, and a row of the product is one of `down` x `across` positions of
// a filter in it. Each of the filter's taps has its own right operand.
template <int HEIGHT, int WIDTH, int STRIDE_H, int STRIDE_W, int PAD_H, int PAD_W, int DILATION_H, int DILATION_W>
struct Patches {
  static constexpr int TAPS = HEIGHT * WIDTH;
  static constexpr bool IS_IMAGE = true;
  u32 down, across;

  DEVICE Coordinates at(u32 m, u32 tap, int channel) const {
    int w = m % across * STRIDE_W - PAD_W + tap % WIDTH * DILATION_W;
    int h = m / across % down * STRIDE_H - PAD_H + tap / WIDTH * DILATION_H;
    return {{channel, w, h, int(m / across / down)}};
  }

  DEVICE void load(u32 destination, const TensorMap* map, u32 barrier, u32 m, u32 tap, int channel) const {
    Coordinates first = at(m, 0, channel);
    tma_load_pixels(destination, map, barrier, {channel, first.at[1], first.at[2], first.at[3]},
                    tap % WIDTH * DILATION_W, tap / WIDTH * DILATION_H);
  }
};

// EXTENT rows or columns of an operand, DEPTH deep, as boxes of 128-byte rows one after another.
// The tensor cores call it transposed if it is not contiguous along the depth.
template <class T, int EXTENT, int DEPTH, bool TRANSPOSED> struct OperandTile {
  static constexpr int INNER = TRANSPOSED ? EXTENT : DEPTH, OUTER = TRANSPOSED ? DEPTH : EXTENT;
  static constexpr int ROW = ROW_BYTES / sizeof(T), BYTES = (INNER + ROW - 1) / ROW * OUTER * ROW_BYTES;

  // Calls `visit(offset, inner, outer)` for one of PARTS parts of each box.
  template <int PARTS, class Visit> static DEVICE void for_boxes(int first, int k, int part, Visit visit) {
    int skipped = part * (OUTER / PARTS);
    UNROLL for (int i = 0; i < INNER; i += ROW)
      visit((i / ROW * OUTER + skipped) * ROW_BYTES, (TRANSPOSED ? first : k) + i, (TRANSPOSED ? k : first) + skipped);
  }

  static DEVICE u32 offset(u32 outer, u32 inner) {
    return (inner / ROW * OUTER + outer) * ROW_BYTES + (inner % ROW * sizeof(T) ^ outer % 8 * 16);
  }

  // What to add to the tile's descriptor for a product that starts at depth `k`.
  static DEVICE int step(int k) { return k * (TRANSPOSED ? ROW_BYTES : sizeof(T)) / 16; }
};

// An epilogue's loads: those that a tile needs once for each row, and those of each chunk.
template <class Rows, class Chunk> struct Fetches {
  Rows rows;
  Chunk chunk;
  DEVICE Fetches(Rows rows, Chunk chunk) : rows(rows), chunk(chunk) {}
};

// `operand(which, batch)` gives the left operand (0) or a right one (1, 2, ...) as a Matrix.
template <class S, class Patches, class Operand> struct MatmulTiles {
  using Left = OperandTile<typename S::T, S::ROWS, S::DEPTH, S::A_TRANSPOSED>;
  using Right = OperandTile<typename S::T, S::COLUMNS, S::DEPTH, S::B_TRANSPOSED>;
  static constexpr int RIGHT_BYTES = S::GROUPS * Right::BYTES, HALVES = 1 + S::ROUNDS;  // See `rounding.cuh`.
  static constexpr int BYTES = Left::BYTES + HALVES * RIGHT_BYTES, BLOCKS = S::CLUSTER * S::SPLIT;
  struct Corner { u32 batch, m, n; };

  Patches patches;
  Operand operand;
  Ring<S::STAGES, BYTES, S::CLUSTER> ring;
  u32 down, across, count, first, stride, part, steps_per_tap, first_step, steps, last_m, last_n;

  DEVICE MatmulTiles(u32 batches, u32 rows, u32 columns, u32 depth, Patches patches, Operand operand, u32 barriers)
      : patches(patches), operand(operand), ring{shared_base(), barriers} {
    down = (rows + S::ROWS * S::CLUSTER - 1) / (S::ROWS * S::CLUSTER);
    across = (columns + S::COLUMNS - 1) / S::COLUMNS;
    count = batches * down * across, first = block_index() / BLOCKS, stride = block_count() / BLOCKS;
    part = block_index() % S::CLUSTER, steps_per_tap = (depth + S::DEPTH - 1) / S::DEPTH;
    // The copy engine is slow to fill in rows past the end, so a last tile overlaps the one before.
    last_m = S::OVERLAP_M && rows >= S::ROWS ? rows - S::ROWS : ~0u;
    last_n = S::OVERLAP_N && columns >= S::COLUMNS ? columns - S::COLUMNS : ~0u;
    u32 all = Patches::TAPS * steps_per_tap, share = block_index() % S::SPLIT;
    first_step = all * share / S::SPLIT;
    steps = S::SPLIT == 1 || all % S::SPLIT == 0 ? all / S::SPLIT : all * (share + 1) / S::SPLIT - first_step;
  }

  // Tiles go row by row through panels of S::PANEL columns, whose right operands stay in L2.
  DEVICE Corner corner(u32 tile) const {
    if (S::BACKWARDS) tile = count - 1 - tile;
    u32 rest = tile % (down * across), start = across <= S::PANEL ? 0 : rest / (down * S::PANEL) * S::PANEL;
    u32 width = across - start < S::PANEL ? across - start : S::PANEL;
    rest -= start * down;
    u32 m = (rest / width * S::CLUSTER + part) * S::ROWS, n = (start + rest % width) * S::COLUMNS;
    return {tile / (down * across), m < last_m ? m : last_m, n < last_n ? n : last_n};
  }

  DEVICE void set_up(int reading_warps) const {
    UNROLL for (int which = 0; which <= S::GROUPS; ++which) prefetch_tensor_map(operand(which, 0).map);
    ring.initialize(reading_warps);
  }

  DEVICE void produce() {
    for (u32 tile = first; tile < count; tile += stride) {
      Corner at = corner(tile);
      auto a = operand(0, at.batch);
      NO_UNROLL for (u32 step = first_step; step < first_step + steps; ++step) {
        u32 tap = Patches::TAPS == 1 ? 0 : step / steps_per_tap, k = (step - tap * steps_per_tap) * S::DEPTH;
        ring.fill(BYTES - S::UNUSED_ROWS * ROW_BYTES, [&](u32 slot, u32 barrier) INLINE {
          if constexpr (Patches::IS_IMAGE) {
            patches.load(slot, a.map, barrier, at.m, tap, k);
          } else {
            Left::template for_boxes<1>(at.m, k, 0, [&](u32 offset, int inner, int outer) INLINE {
              a.load(slot + offset, barrier, inner, outer);
            });
          }
          EACH(S::GROUPS, HALVES) {
            int group = i, skipped = 32 * j;
            auto b = operand(1 + group, Patches::IS_IMAGE ? tap : at.batch);
            u32 place = slot + Left::BYTES + group * Right::BYTES + j * RIGHT_BYTES;
            if constexpr (S::DIRECT) {
              UNROLL for (int n = 0; n < S::COLUMNS; n += 32)
                if ((group * S::COLUMNS + n) / 32 % S::CLUSTER == part)
                  b.template load_woven<S::CLUSTER>(place + n * ROW_BYTES, barrier, k + skipped, at.n + n);
            } else {
              Right::template for_boxes<S::CLUSTER>(at.n, k, part, [&](u32 offset, int inner, int outer) INLINE {
                b.template load<S::CLUSTER>(place + offset, barrier, inner + skipped, outer);
              });
            }
          }
        });
      }
    }
    ring.drain();
  }

  // Runs the generated epilogue around `multiply(accumulators)`, on SLABS x 64 rows from `row` on.
  template <int SLABS, bool INTERLEAVED, class Fetch, class Finish, class Multiply>
  DEVICE void compute(u32 tile, u32 row, u32 staging, Fetch fetch, Finish finish, Multiply multiply) const {
    Corner at = corner(tile);
    decltype(fetch.rows(0, 0)) by_row;
    auto epilogue = make_epilogue<SLABS, S::GROUPS, S::COLUMNS, INTERLEAVED, S::VECTOR, S::DIRECT, S::SPARE, S::ROLLED>(
        [&](u32 m, u32 n) INLINE { return fetch.chunk(at.batch, m, n); },
        [&](u32 m, u32 n, auto& fetched, auto& values) INLINE { finish(at.batch, m, n, fetched, values, by_row); },
        at.m + row, at.n);
    auto start = [&]() INLINE { by_row = fetch.rows(at.batch, epilogue.row), epilogue.start(); };
    if (S::FETCH_EARLY) start();
    // Left undefined, these would count as live all through the previous tile's epilogue.
    float accumulators[SLABS][S::GROUPS * S::COLUMNS / 2] = {};
    multiply(accumulators);
    if (!S::FETCH_EARLY) start();
    if constexpr (S::SPLIT > 1) epilogue.template run_split<S::SPLIT>(accumulators, shared_base());
    else epilogue.run(accumulators, staging);
  }

  // The threads that compute nothing stay for the two cluster barriers of `run_split`.
  DEVICE void leave() const {
    if (S::SPLIT == 1 || thread_index() < 128 * S::CONSUMERS) return;
    sync_warp();
    meet_cluster();
    meet_cluster();
  }
};

}  // namespace mlc

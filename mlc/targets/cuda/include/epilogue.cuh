// From the tensor cores' accumulators to the generated code that stores them.
#pragma once

#include "pipeline.cuh"

namespace mlc {

// Of a warpgroup's 64 rows, a thread has this one and the one 8 further on. Where it loads the left
// operand by itself, taking the even rows first keeps it clear of bank conflicts.
template <bool INTERLEAVED = false> DEVICE u32 first_row() {
  u32 thread = thread_index() % 128, row = thread % 32 / 4;
  return thread / 32 * 16 + (INTERLEAVED ? row % 4 * 2 + row / 4 : row);
}

// Runs a generated epilogue over a warpgroup's accumulators: SLABS of 64 rows, each holding GROUPS
// results of COLUMNS columns side by side.
//
// The tensor cores leave each thread with pairs of columns. A warp passes 16 x 32 of them at a time
// through shared memory, after which a thread has 8 consecutive columns of two rows, 8 rows apart.
// Where rows are not aligned for that, BY_LANES gives it one column of all 16 rows instead.
// `fetch(m, n)` starts the epilogue's loads for those, and `finish(m, n, fetched, values)` does
// the rest. Fetches run two chunks ahead, the first ones during the main loop.
template <int SLABS, int GROUPS, int COLUMNS, bool INTERLEAVED, bool BY_LANES, class Fetch, class Finish>
struct Epilogue {
  static constexpr int ACROSS = ceil_div(COLUMNS, 32), CHUNKS = SLABS * ACROSS;
  static constexpr int AHEAD = CHUNKS < 2 ? 1 : 2;
  Fetch fetch;
  Finish finish;
  u32 own_row, own_column;
  decltype(fetch(0, 0)) fetched[AHEAD];

  DEVICE u32 row(int chunk) const { return own_row + chunk / ACROSS * 64; }
  DEVICE u32 column(int chunk) const { return own_column + chunk % ACROSS * 32 - 16 * is_idle(chunk); }

  // A tile may end in the middle of a chunk. Threads past its end fetch what their neighbours do.
  static DEVICE bool is_idle(int chunk) {
    return COLUMNS % 32 == 16 && chunk % ACROSS == ACROSS - 1 && thread_index() & (BY_LANES ? 16 : 2);
  }

  DEVICE Epilogue(Fetch fetch, Finish finish, u32 m, u32 n) : fetch(fetch), finish(finish) {
    own_row = m + (BY_LANES ? thread_index() % 128 / 32 * 16 : first_row<INTERLEAVED>());
    own_column = n + (BY_LANES ? thread_index() % 32 : thread_index() % 4 * 8);
  }

  DEVICE void start() {
    UNROLL for (int chunk = 0; chunk < AHEAD; ++chunk) fetched[chunk] = fetch(row(chunk), column(chunk));
  }

  using Values = float[BY_LANES ? 16 : 2][BY_LANES ? 1 : 8];
  using Accumulators = float[SLABS][GROUPS * COLUMNS / 2];

  // A chunk takes 2 KB. The exclusive-or spreads both directions over all banks.
  template <class Store> static DEVICE void write(u32 place, const Accumulators& accumulators, int group, int chunk, Store store) {
    u32 lane = thread_index() % 32;
    UNROLL for (int j = 0; j < 4; ++j) {
      int first = chunk % ACROSS * 32 + 8 * j;
      const float* a = accumulators[chunk / ACROSS] + (group * COLUMNS + (first < COLUMNS ? first : 0)) / 2;
      store(place + j * 512 + (lane ^ j) * 16, a[0], a[1], a[2], a[3]);
    }
  }

  static DEVICE void read(u32 place, Values& v) {
    u32 lane = thread_index() % 32;
    if constexpr (BY_LANES) {
      UNROLL for (int source = 0; source < 8; ++source) {
        int row = INTERLEAVED ? source % 4 * 2 + source / 4 : source;
        float a, b, c, d;
        load_shared4(place + lane / 8 * 512 + (4 * source + lane % 8 / 2 ^ lane / 8) * 16, a, b, c, d);
        v[row][0] = lane % 2 ? b : a, v[row + 8][0] = lane % 2 ? d : c;
      }
    } else {
      UNROLL for (int j = 0; j < 4; ++j)
        load_shared4(place + lane % 4 * 512 + (lane ^ j) * 16, v[0][2 * j], v[0][2 * j + 1], v[1][2 * j], v[1][2 * j + 1]);
    }
  }

  // Calls `visit(chunk, chunk % AHEAD)` in a real loop, which keeps the code small.
  template <class Visit> DEVICE void for_chunks(Visit visit) {
    NO_UNROLL for (int round = 0; round < CHUNKS; round += AHEAD) {
      UNROLL for (int ahead = 0; ahead < AHEAD; ++ahead) {
        int chunk = round + ahead;
        if (CHUNKS % AHEAD && chunk == CHUNKS) break;
        visit(chunk, ahead);
        if (chunk + AHEAD < CHUNKS) fetched[ahead] = fetch(row(chunk + AHEAD), column(chunk + AHEAD));
      }
    }
  }

  DEVICE void run(const Accumulators& accumulators, u32 staging) {
    staging += thread_index() / 32 * 2048;
    for_chunks([&](int chunk, int ahead) INLINE {
      Values values[GROUPS];
      UNROLL for (int group = 0; group < GROUPS; ++group) {
        // Registers can only be named by constants.
        UNROLL for (int c = ahead; c < CHUNKS; c += AHEAD)
          if (c == chunk) write(staging, accumulators, group, c, [](auto... all) INLINE { store_shared4(all...); });
        sync_warp();
        read(staging, values[group]);
        sync_warp();
      }
      if (!is_idle(chunk)) finish(row(chunk), column(chunk), fetched[ahead], values);
    });
  }

  // For a cluster whose BLOCKS blocks each hold a part of the sums. They share out the chunks, and
  // send each part to its chunk's owner, which adds them in a fixed order. No barrier follows the
  // stores to global memory, because it would wait for them.
  template <int BLOCKS> DEVICE void run_split(const Accumulators& accumulators, u32 scratch) {
    u32 first = thread_index() / 32 * CHUNKS, own = block_index() % BLOCKS;
    auto owner = [&](int chunk) INLINE { return (first + chunk) % BLOCKS; };
    auto place = [&](int chunk, int group, u32 sender) INLINE {
      return scratch + ((first + chunk - owner(chunk) + sender) * GROUPS + group) * 2048;
    };
    meet_cluster();  // Every block has finished with what `scratch` held.
    EACH(CHUNKS, GROUPS) {
      write(place(i, j, own), accumulators, j, i, [&](auto... all) INLINE { store_shared4_at(owner(i), all...); });
    }
    sync_cluster();
    for_chunks([&](int chunk, int ahead) INLINE {
      if (owner(chunk) != own) return;
      Values values[GROUPS] = {}, part;
      UNROLL for (int group = 0; group < GROUPS; ++group) {
        UNROLL for (int sender = 0; sender < BLOCKS; ++sender) {
          read(place(chunk, group, sender), part);
          EACH((BY_LANES ? 16 : 2), (BY_LANES ? 1 : 8)) values[group][i][j] += part[i][j];
        }
      }
      if (!is_idle(chunk)) finish(row(chunk), column(chunk), fetched[ahead], values);
    });
  }
};

template <int SLABS, int GROUPS, int COLUMNS, bool INTERLEAVED, bool BY_LANES, class Fetch, class Finish>
DEVICE auto make_epilogue(Fetch fetch, Finish finish, u32 m, u32 n) {
  return Epilogue<SLABS, GROUPS, COLUMNS, INTERLEAVED, BY_LANES, Fetch, Finish>(fetch, finish, m, n);
}

}  // namespace mlc

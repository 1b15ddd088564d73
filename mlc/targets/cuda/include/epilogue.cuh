// From the tensor cores' accumulators to the generated code that stores them.
#pragma once

#include "pipeline.cuh"

namespace mlc {

// Of a warpgroup's 64 rows, a thread has this one and the one 8 further on. Where it loads the left
// operand by itself, taking the even rows first keeps it clear of bank conflicts.
template <bool INTERLEAVED> DEVICE u32 row_of(u32 quad) { return INTERLEAVED ? quad % 4 * 2 + quad / 4 : quad; }

template <bool INTERLEAVED = false> DEVICE u32 first_row() {
  u32 thread = thread_index() % 128;
  return thread / 32 * 16 + row_of<INTERLEAVED>(thread % 32 / 4);
}

DEVICE constexpr int rows_of_thread(int vector) { return vector == 1 ? 16 : 2; }

// Runs a generated epilogue over a warpgroup's accumulators: SLABS of 64 rows, each holding GROUPS
// results of COLUMNS columns side by side. It takes a chunk of 32 columns at a time.
//
// The tensor cores leave each thread with pairs of columns, and the epilogue wants 8 consecutive
// ones of two rows, 8 rows apart, in each slab. Either the right operand's columns were loaded in an
// order that makes the pairs consecutive (DIRECT), or each warp passes them through shared memory.
// That is for a VECTOR of 8. With 4, a thread has two runs of 4 columns, 16 apart, so that stores of
// floats fill whole sectors; it swaps pairs with its neighbour, which moves a quarter as much.
// With 1, for rows that are not aligned, it has one column of 16 rows.
//
// `fetch(m, n)` starts the epilogue's loads for a chunk, and `finish(m, n, fetched, values)` does
// the rest. Fetches run as far ahead as SPARE registers, and those of finished chunks, allow.
// If ROLLED, the chunks share one copy of that code, which then fits in the instruction cache.
template <int SLABS, int GROUPS, int COLUMNS, bool INTERLEAVED, int VECTOR, bool DIRECT, int SPARE, bool ROLLED,
          class Fetch, class Finish>
struct Epilogue {
  static constexpr bool BY_LANES = VECTOR == 1;
  static constexpr int CHUNKS = ceil_div(COLUMNS, 32), ROWS = rows_of_thread(VECTOR), WIDTH = BY_LANES ? 1 : 8;
  Fetch fetch;
  Finish finish;
  u32 row, first_column;
  decltype(fetch(0, 0)) fetched[CHUNKS];

  using Values = float[GROUPS][SLABS * ROWS][WIDTH];
  using Accumulators = float[SLABS][GROUPS * COLUMNS / 2];

  DEVICE Epilogue(Fetch fetch, Finish finish, u32 m, u32 n) : fetch(fetch), finish(finish) {
    row = m + (BY_LANES ? thread_index() % 128 / 32 * 16 : first_row<INTERLEAVED>());
    u32 lane = thread_index() % 32;
    first_column = n + (BY_LANES ? lane : VECTOR == 8 ? lane % 4 * 8 : lane % 2 * 8 + lane % 4 / 2 * 4);
  }

  DEVICE u32 column(int chunk) const { return first_column + chunk * 32 - 16 * is_idle(chunk); }

  // A tile may end in the middle of a chunk. Threads past its end fetch what their neighbours do.
  static DEVICE bool is_idle(int chunk) {
    return COLUMNS % 32 == 16 && chunk == CHUNKS - 1 && thread_index() & (BY_LANES ? 16 : 2);
  }

  // How many chunks have been fetched once `done` are finished.
  DEVICE int fetched_after(int done) const {
    int room = (SPARE + done * 16 * SLABS * GROUPS) / ceil_div(sizeof(fetched[0]), 4);
    return minimum(done + maximum(minimum(room, 3), 1), +CHUNKS);
  }

  DEVICE void fetch_between(int first, int end) {
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      if (first <= chunk && chunk < end) fetched[chunk] = fetch(row, column(chunk));
  }

  DEVICE void start() { fetch_between(0, ROLLED ? 1 : fetched_after(0)); }

  // The four values of pair `j` of a chunk: two columns of the upper row, then of the lower.
  static DEVICE const float* pair(const Accumulators& accumulators, int slab, int group, int chunk, int j) {
    int first = chunk * 32 + 8 * j;
    return accumulators[slab] + (group * COLUMNS + (first < COLUMNS ? first : 0)) / 2;
  }

  // A slab of a chunk takes 2 KB for each warp. The exclusive-or spreads both directions over all banks.
  template <class Store>
  static DEVICE void write(u32 place, const Accumulators& accumulators, int slab, int group, int chunk, Store store) {
    UNROLL for (int j = 0; j < 4; ++j) {
      const float* a = pair(accumulators, slab, group, chunk, j);
      store(place + j * 512 + (thread_index() % 32 ^ j) * 16, a[0], a[1], a[2], a[3]);
    }
  }

  static DEVICE void read(u32 place, float (*v)[WIDTH]) {
    u32 lane = thread_index() % 32;
    if constexpr (BY_LANES) {
      UNROLL for (int source = 0; source < 8; ++source) {
        int row = row_of<INTERLEAVED>(source);
        float a, b, c, d;
        load_shared4(place + lane / 8 * 512 + (4 * source + lane % 8 / 2 ^ lane / 8) * 16, a, b, c, d);
        v[row][0] = lane % 2 ? b : a, v[row + 8][0] = lane % 2 ? d : c;
      }
    } else {
      UNROLL for (int j = 0; j < 4; ++j) {
        u32 pair = VECTOR == 8 ? lane % 4 : lane % 2 + j / 2 * 2;
        u32 source = lane / 4 * 4 + (VECTOR == 8 ? j : lane % 4 / 2 * 2 + j % 2);
        load_shared4(place + pair * 512 + (source ^ pair) * 16, v[0][2 * j], v[0][2 * j + 1], v[1][2 * j], v[1][2 * j + 1]);
      }
    }
  }

  // `gather(chunk, group, slab, rows)` fills in values, for each chunk that `is_wanted`.
  template <class IsWanted, class Gather> DEVICE void for_chunks(IsWanted is_wanted, Gather gather) {
    if constexpr (ROLLED) {
      NO_UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        auto own = fetched[0];
        if (chunk + 1 < CHUNKS) fetched[0] = fetch(row, column(chunk + 1));
        if (!is_wanted(chunk)) continue;
        Values values = {};
        UNROLL for (int known = 0; known < CHUNKS; ++known)  // Registers have no run-time index.
          if (known == chunk) EACH(GROUPS, SLABS) gather(known, i, j, values[i] + j * ROWS);
        if (!is_idle(chunk)) finish(row, column(chunk), own, values);
      }
    } else {
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        if (is_wanted(chunk)) {
          Values values;
          EACH(GROUPS, SLABS) gather(chunk, i, j, values[i] + j * ROWS);
          if (!is_idle(chunk)) finish(row, column(chunk), fetched[chunk], values);
        }
        fetch_between(fetched_after(chunk), fetched_after(chunk + 1));
      }
    }
  }

  DEVICE void run(const Accumulators& accumulators, u32 staging) {
    staging += thread_index() / 32 * 2048;
    for_chunks([](int) { return true; }, [&](int chunk, int group, int slab, float (*rows)[WIDTH]) INLINE {
      if constexpr (DIRECT) {
        EACH(2, 8) rows[i][j] = pair(accumulators, slab, group, chunk, j / 2)[2 * i + j % 2];
      } else if constexpr (VECTOR == 4) {
        bool is_odd = thread_index() % 2;
        UNROLL for (int run = 0; run < 2; ++run) EACH(2, 2) {
          float even = pair(accumulators, slab, group, chunk, 2 * run)[2 * i + j];
          float odd = pair(accumulators, slab, group, chunk, 2 * run + 1)[2 * i + j];
          float got = bit_cast<float>(shuffle_xor(bit_cast<u32>(is_odd ? even : odd), 1));
          rows[i][4 * run + j] = is_odd ? got : even, rows[i][4 * run + 2 + j] = is_odd ? odd : got;
        }
      } else {
        write(staging, accumulators, slab, group, chunk, [](auto... all) INLINE { store_shared4(all...); });
        sync_warp();
        read(staging, rows);
        sync_warp();
      }
    });
  }

  // For a cluster whose BLOCKS blocks each hold a part of the sums. They share out the chunks, and
  // send each part to its chunk's owner, which adds them in a fixed order. No barrier follows the
  // stores to global memory, because it would wait for them.
  template <int BLOCKS> DEVICE void run_split(const Accumulators& accumulators, u32 scratch) {
    u32 first = thread_index() / 32 * CHUNKS, own = block_index() % BLOCKS;
    auto owner = [&](int chunk) INLINE { return (first + chunk) % BLOCKS; };
    auto place = [&](int chunk, int group, int slab, u32 sender) INLINE {
      return scratch + (((first + chunk - owner(chunk) + sender) * GROUPS + group) * SLABS + slab) * 2048;
    };
    meet_cluster();  // Every block has finished with what `scratch` held.
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      auto send = [&](auto... all) INLINE { store_shared4_at(owner(chunk), all...); };
      EACH(GROUPS, SLABS) write(place(chunk, i, j, own), accumulators, j, i, chunk, send);
    }
    sync_cluster();
    auto is_own = [&](int chunk) INLINE { return owner(chunk) == own; };
    for_chunks(is_own, [&](int chunk, int group, int slab, float (*rows)[WIDTH]) INLINE {
      read(place(chunk, group, slab, 0), rows);
      UNROLL for (int sender = 1; sender < BLOCKS; ++sender) {
        float part[ROWS][WIDTH];
        read(place(chunk, group, slab, sender), part);
        EACH(ROWS, WIDTH) rows[i][j] += part[i][j];
      }
    });
  }
};

template <int SLABS, int GROUPS, int COLUMNS, bool INTERLEAVED, int VECTOR, bool DIRECT = false, int SPARE = 16,
          bool ROLLED = false, class Fetch, class Finish>
DEVICE auto make_epilogue(Fetch fetch, Finish finish, u32 m, u32 n) {
  return Epilogue<SLABS, GROUPS, COLUMNS, INTERLEAVED, VECTOR, DIRECT, SPARE, ROLLED, Fetch, Finish>(fetch, finish, m, n);
}

}  // namespace mlc

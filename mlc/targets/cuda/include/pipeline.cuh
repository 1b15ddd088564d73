// What the main loops of matmul and attention share: one warp copies tiles into rings in shared
// memory, and consumer warpgroups multiply them and run the generated epilogue.
#pragma once

#include "tiles.cuh"

namespace mlc {

constexpr int ROW_BYTES = 128;  // of a tile in shared memory, which is one swizzle pattern wide
constexpr int ROW_ELEMENTS = 64;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// One matrix of a batch, as the copy engine addresses it.
template <int RANK> struct Matrix {
  const TensorMap* map;
  int batch[3];

  template <int BLOCKS = 1> DEVICE void load(u32 destination, u32 barrier, int inner, int outer) const {
    tma_load<RANK, BLOCKS>(destination, map, barrier, {inner, outer, batch[0], batch[1], batch[2]});
  }

  DEVICE void prefetch(int inner, int outer) const {
    tma_prefetch<RANK>(map, {inner, outer, batch[0], batch[1], batch[2]});
  }
};

// A queue of STAGES slots of BYTES each. Each side walks it with its own copy of this object.
template <int STAGES, int BYTES, int CLUSTER = 1> struct Ring {
  static constexpr int BARRIER_BYTES = 16 * STAGES;
  u32 slots, barriers, stage = 0, parity = 0;

  DEVICE u32 slot() const { return slots + stage * BYTES; }
  DEVICE u32 full() const { return barriers + 16 * stage; }
  DEVICE u32 empty() const { return full() + 8; }

  DEVICE void initialize(int consumer_warps) const {
    UNROLL for (int s = 0; s < STAGES; ++s) {
      barrier_init(barriers + 16 * s, 1);
      barrier_init(barriers + 16 * s + 8, consumer_warps * CLUSTER);
    }
  }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE void skip(u32 count) {
    parity ^= (stage + count) / STAGES % 2;
    stage = (stage + count) % STAGES;
  }

  DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
  DEVICE void wait_until_full() const { barrier_wait(full(), parity); }

  // The producer's step. `copy(slot, barrier)` starts the loads that fill the slot.
  template <class Copy> DEVICE void fill(u32 bytes, Copy copy) {
    wait_until_empty();
    barrier_expect(full(), bytes);
    copy(slot(), full());
    advance();
  }

  // The consumer's step: gives the slot as it now is, and moves on.
  DEVICE Ring take() {
    wait_until_full();
    Ring taken = *this;
    advance();
    return taken;
  }

  // Every block of the cluster writes into this slot, so all of them are told.
  DEVICE void release() const {
    u32 lane = thread_index() % 32;
    if constexpr (CLUSTER == 1) {
      if (lane == 0) barrier_arrive(empty());
    } else if (lane < CLUSTER) {
      barrier_arrive_at(empty(), lane);
    }
  }
};

// Describes swizzled rows of 128 bytes to the tensor cores. For a transposed operand, `next_block`
// is the distance from one 64 elements of M or N to the next.
DEVICE u64 descriptor(u32 address, u32 next_block = 16) {
  u32 own = address & 0x3ffff;  // In a cluster, the upper bits hold the block's rank.
  return u64(0x40000000u | 8 * ROW_BYTES / 16) << 32 | (own / 16 | next_block / 16 << 16);
}

template <class T, int N> DEVICE void pin(T (&values)[N]) {
  UNROLL for (T& value : values) pin(value);
}

// Starts a block: sets up its barriers, then runs `produce()` in one thread and `consume(index)`
// in each of the CONSUMERS warpgroups. With REGISTERS, consumers take the producer's registers.
template <int CONSUMERS, int REGISTERS, int CLUSTER, class Setup, class Produce, class Consume>
DEVICE void specialize_warps(Setup setup, Produce produce, Consume consume) {
  bool is_producer = thread_index() == 128 * CONSUMERS;
  if (is_producer) {
    setup();
    fence_barrier_init();
  }
  sync_warp();
  if constexpr (CLUSTER > 1) sync_cluster(); else sync_block();
  allow_next_kernel();
  // The shuffle tells the compiler that all threads of a warp agree.
  int warpgroup = shuffle(thread_index() / 128, 0);
  if (warpgroup == CONSUMERS) {
    if constexpr (REGISTERS) give_up_registers<CONSUMERS == 2 ? 40 : 32>();
    if (is_producer) produce();
  } else {
    if constexpr (REGISTERS) take_registers<REGISTERS>();
    wait_for_previous_kernel();
    consume(warpgroup);
  }
}

// Runs a generated epilogue over a warpgroup's accumulators: SLABS of 64 rows, each holding GROUPS
// results of COLUMNS columns side by side.
//
// The tensor cores leave each thread with pairs of columns. A warp passes 16 x 32 of them at a time
// through shared memory, after which a thread has 8 consecutive columns of two rows, 8 rows apart.
// `fetch(m, n)` starts the epilogue's loads for those, and `finish(m, n, fetched, values)` does
// the rest. Fetches run two chunks ahead, the first ones during the main loop.
template <int SLABS, int GROUPS, int COLUMNS, class Fetch, class Finish> struct Epilogue {
  static constexpr int ACROSS = ceil_div(COLUMNS, 32), CHUNKS = SLABS * ACROSS;
  static constexpr int AHEAD = CHUNKS < 2 ? 1 : 2;
  Fetch fetch;
  Finish finish;
  u32 first_row, first_column;
  decltype(fetch(0, 0)) fetched[AHEAD];

  DEVICE u32 row(int chunk) const { return first_row + chunk / ACROSS * 64; }
  DEVICE u32 column(int chunk) const { return first_column + chunk % ACROSS * 32; }

  DEVICE Epilogue(Fetch fetch, Finish finish, u32 m, u32 n) : fetch(fetch), finish(finish) {
    u32 thread = thread_index() % 128;
    first_row = m + thread / 32 * 16 + thread % 32 / 4;
    first_column = n + thread % 4 * 8;
  }

  DEVICE void start() {
    UNROLL for (int chunk = 0; chunk < AHEAD; ++chunk) fetched[chunk] = fetch(row(chunk), column(chunk));
  }

  DEVICE void run(float (&accumulators)[SLABS][GROUPS * COLUMNS / 2], u32 staging) {
    u32 lane = thread_index() % 32, quad = lane % 4;
    staging += thread_index() / 32 * 2048 + lane / 4 * 64;
    // A real loop keeps the code small. Only the choice of registers is unrolled.
    NO_UNROLL for (int round = 0; round < CHUNKS; round += AHEAD) {
      UNROLL for (int ahead = 0; ahead < AHEAD; ++ahead) {
        int chunk = round + ahead;
        if (CHUNKS % AHEAD && chunk == CHUNKS) break;
        float values[GROUPS][2][8];
        UNROLL for (int group = 0; group < GROUPS; ++group) {
          UNROLL for (int c = ahead; c < CHUNKS; c += AHEAD) {
            if (c != chunk) continue;
            UNROLL for (int j = 0; j < 4; ++j) {
              int first = c % ACROSS * 32 + 8 * j;
              const float* a = accumulators[c / ACROSS] + (group * COLUMNS + (first < COLUMNS ? first : 0)) / 2;
              store_shared4(staging + j * 512 + (quad ^ j) * 16, a[0], a[1], a[2], a[3]);
            }
          }
          sync_warp();
          auto& [upper, lower] = values[group];
          UNROLL for (int j = 0; j < 4; ++j)
            load_shared4(staging + quad * 512 + (quad ^ j) * 16, upper[2 * j], upper[2 * j + 1],
                         lower[2 * j], lower[2 * j + 1]);
          sync_warp();
        }
        finish(row(chunk), column(chunk), fetched[ahead], values);
        if (chunk + AHEAD < CHUNKS) fetched[ahead] = fetch(row(chunk + AHEAD), column(chunk + AHEAD));
      }
    }
  }
};

template <int SLABS, int GROUPS, int COLUMNS, class Fetch, class Finish>
DEVICE auto make_epilogue(Fetch fetch, Finish finish, u32 m, u32 n) {
  return Epilogue<SLABS, GROUPS, COLUMNS, Fetch, Finish>(fetch, finish, m, n);
}

}  // namespace mlc

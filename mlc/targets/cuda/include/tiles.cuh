// What generated tile code is made of. A thread holds its share of a tile as a small array.
#pragma once

#include "scalar.cuh"

// Runs the next statement for each element `[i][j]` of such an array.
#define EACH(ROWS, COLUMNS) UNROLL for (int i = 0; i < ROWS; ++i) UNROLL for (int j = 0; j < COLUMNS; ++j)

namespace mlc {

// How a launch keeps its place among the others. Each may start before the one in front has ended.
// One that FOLLOWS does not wait for that, so one that LEADS lets none start until its own wait is
// over. A kernel never ends before the one in front does.
struct Order {
  enum : i64 { ALONE, LEADS, FOLLOWS } kind;

  DEVICE void enter() const { if (kind != LEADS) allow_next_kernel(); }

  // Comes before any access to global memory.
  DEVICE void wait() const {
    if (kind == FOLLOWS) forget_cached_memory();
    else wait_for_previous_kernel();
    if (kind == LEADS) allow_next_kernel();
  }

  // Both, for a kernel with small blocks. If it let the next start before its wait, a chain of such
  // kernels would fill the GPU with waiting blocks, and those would be spread unevenly.
  DEVICE void start() const {
    if (kind == FOLLOWS) allow_next_kernel(), forget_cached_memory();
    else wait_for_previous_kernel(), allow_next_kernel();
  }

  DEVICE void leave() const {
    if (kind == FOLLOWS && block_index() + 1 == block_count() && thread_index() == 0) wait_for_previous_kernel();
  }
};

// Moved into an f16's fields, the bits give the value divided by 256.
DEVICE float unpack_f8(u8 bits) {
  return (bits & 0x7f) == 0x7f ? not_a_number() : f16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

template <> DEVICE float round_to<f8>(float x) { return unpack_f8(pack_f8(x, 0)); }

// N consecutive elements as memory has them. Converting them only where they are used lets a
// load stay in flight.
template <class T, int N> struct Packed {
  static constexpr int SIZE = sizeof(T), BYTES = N * SIZE, PIECE = BYTES < 16 ? BYTES : 16;
  u32 words[(BYTES + 3) / 4];

  DEVICE auto operator[](int n) const {
    u32 word = words[n * SIZE / 4];
    if constexpr (is_same<T, f8>) return unpack_f8(word >> n % 4 * 8);
    else if constexpr (is_half<T>) return unpack_half<T>(word, n % 2);
    else if constexpr (SIZE == 8) return bit_cast<T>(word | u64(words[2 * n + 1]) << 32);
    else if constexpr (SIZE == 4) return bit_cast<T>(word);
    else return T(word >> n * SIZE % 4 * 8 & (1u << 8 * SIZE) - 1);
  }

  // Loads the first `count` elements if `wanted`, and makes the others 0.
  template <bool ALIGNED = true> DEVICE void load(const T* from, bool wanted = true, i64 count = N) {
    UNROLL for (u32& word : words) word = 0;
    if (ALIGNED && wanted && count >= N) {
      UNROLL for (int at = 0; at < BYTES; at += PIECE) load_global<PIECE>(words + at / 4, from + at / SIZE);
    } else if (SIZE == 2 && N > 1 && wanted && count >= N) {
      // Whole words, from the element in front if the first one is the upper half of a word.
      u32 is_odd = u64(from) / 2 % 2, loaded[(N + 1) / 2 + 1] = {};
      UNROLL for (int n = 0; n < N / 2; ++n) load_global<4>(loaded + n, from - is_odd + 2 * n);
      if (is_odd) load_global<2>(loaded + N / 2, from + N - 1);
      UNROLL for (int n = 0; n < N / 2; ++n) words[n] = (u64(loaded[n + 1]) << 32 | loaded[n]) >> 16 * is_odd;
    } else if (wanted) {
      UNROLL for (int n = 0; n < N - ALIGNED; ++n) {
        u32 element[2] = {};
        if (n < count) load_global<SIZE>(element, from + n);
        words[n * SIZE / 4] |= element[0] << n * SIZE % 4 * 8;
        if constexpr (SIZE == 8) words[2 * n + 1] = element[1];
      }
    }
  }

  // Stores `value(0)`, `value(1)`, ..., rounding floats to T.
  template <class Value> static DEVICE void store(T* to, Value value, bool wanted = true, i64 count = N) {
    u32 words[(BYTES + 3) / 4] = {};
    UNROLL for (int n = 0; n < N; ++n) {
      if constexpr (is_same<T, f8>) {
        if (n % 2 == 0) words[n / 4] |= pack_f8(value(n), n + 1 < N ? value(n + 1) : 0) << n % 4 * 8;
      } else if constexpr (is_half<T>) {
        if (n % 2 == 0) words[n / 2] = pack_halves<T>(value(n), n + 1 < N ? value(n + 1) : 0);
      } else if constexpr (SIZE == 8) {
        u64 bits = bit_cast<u64>(T(value(n)));
        words[2 * n] = bits, words[2 * n + 1] = bits >> 32;
      } else if constexpr (SIZE == 4) {
        words[n] = bit_cast<u32>(T(value(n)));
      } else {
        words[n * SIZE / 4] |= (u32(T(value(n))) & (1u << 8 * SIZE) - 1) << n * SIZE % 4 * 8;
      }
    }
    if (wanted && count >= N) {
      UNROLL for (int at = 0; at < BYTES; at += PIECE) store_global<PIECE>(to + at / SIZE, words + at / 4);
    } else if (wanted) {
      UNROLL for (int n = 0; n < N - 1; ++n) {
        u32 element[2] = {words[n * SIZE / 4] >> n * SIZE % 4 * 8, SIZE == 8 ? words[(n * SIZE + 4) / 4] : 0};
        if (n < count) store_global<SIZE>(to + n, element);
      }
    }
  }

  // Combines the values with what memory holds, atomically.
  template <Combine HOW, class Value>
  static DEVICE void combine(T* to, Value value, bool wanted = true, i64 count = N) {
    if constexpr (is_same<T, f32> && N % 4 == 0) {
      if (wanted && count >= N) {
        UNROLL for (int n = 0; n < N; n += 4) add_global4(to + n, value(n), value(n + 1), value(n + 2), value(n + 3));
        return;
      }
    }
    UNROLL for (int n = 0; n < N; ++n)
      if (wanted && n < count) combine_global<HOW>(to + n, T(value(n)));
  }
};

template <class T> DEVICE T load_or_zero(const T* from, bool wanted) {
  Packed<T, 1> held;
  held.load(from, wanted);
  return held[0];
}

// Whether an access that is `wanted` may go ahead. An index out of range is an error.
DEVICE bool checked(bool wanted, i64 index, u64 size) {
  if (wanted && u64(index) >= size) report_bad_index();
  return wanted && u64(index) < size;
}

// The same for a whole kernel, with one report at its end. No branch then holds up the loads.
struct LateCheck {
  bool has_failed = false;

  DEVICE bool operator()(bool wanted, i64 index, u64 size) {
    has_failed |= wanted & (u64(index) >= size);
    return wanted & (u64(index) < size);
  }

  DEVICE ~LateCheck() { if (has_failed) report_bad_index(); }
};

// Applies `move` to each 32-bit word of a value.
template <class T, class Move> DEVICE T by_words(T value, Move move) {
  if constexpr (sizeof(T) == 8) {
    u64 bits = bit_cast<u64>(value), low = move(u32(bits), 0);
    return bit_cast<T>(low | u64(move(u32(bits >> 32), 1)) << 32);
  } else if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(move(bit_cast<u32>(value), 0));
  } else {
    return T(move(u32(value), 0));
  }
}

template <class T> DEVICE T exchanged(T value, u32 distance) {
  return by_words(value, [&](u32 word, int) INLINE { return shuffle_xor(word, distance); });
}

// The COUNT threads of a row, which lie STRIDE apart. If they span several warps, those meet in 8
// bytes of `scratch` for each warp and each of a thread's VALUES.
template <int STRIDE, int COUNT, int VALUES> struct RowThreads {
  static constexpr int IN_WARP = STRIDE >= 32 ? 1 : COUNT < 32 / STRIDE ? COUNT : 32 / STRIDE;
  static constexpr int WARPS = COUNT / IN_WARP;
  u32 scratch;

  DEVICE u32 column() const { return thread_index() / STRIDE % COUNT; }

  // Threads of a warp that hold different rows use different banks.
  DEVICE u32 slot(int number, int warp) const {
    u32 thread = thread_index();
    return scratch + (((thread / (STRIDE * COUNT) * VALUES + number) * WARPS + warp) * STRIDE + thread % STRIDE) * 8;
  }

  // Shows the other warps this one's `value(0)`, `value(1)`, ...
  template <class Value> DEVICE void share(Value value) const {
    if (column() % IN_WARP == 0) {
      EACH(VALUES, 1) by_words(value(i), [&](u32 word, int half) INLINE {
        return store_shared(slot(i, column() / IN_WARP) + 4 * half, word), word;
      });
    }
    sync_block();
  }

  template <class T> DEVICE T shared(int number, int warp) const {
    return by_words(T(), [&](u32, int half) INLINE { return load_shared(slot(number, warp) + 4 * half); });
  }
};

// Combines each of a thread's ROWS values with those of the other threads of its row, and gives
// all of them the result.
template <int STRIDE, int COUNT, class T, int ROWS, class Combine>
DEVICE void reduce_rows(T (&values)[ROWS][1], u32 scratch, Combine combine) {
  using Row = RowThreads<STRIDE, COUNT, ROWS>;
  UNROLL for (int distance = STRIDE; distance < STRIDE * Row::IN_WARP; distance *= 2)
    EACH(ROWS, 1) values[i][0] = combine(values[i][0], exchanged(values[i][0], distance));
  if constexpr (Row::WARPS > 1) {
    Row row{scratch};
    row.share([&](int i) INLINE { return values[i][0]; });
    EACH(ROWS, Row::WARPS) {
      T part = row.template shared<T>(i, j);
      values[i][0] = j ? combine(values[i][0], part) : part;
    }
  }
}

// Turns the values into running totals that go on from `totals`, and moves those past the tile.
// Along a row, the threads take turns with vectors of WIDTH values.
template <int STRIDE, int COUNT, int WIDTH, class T, int ROWS, int COLUMNS, class Combine>
DEVICE void scan_rows(T (&values)[ROWS][COLUMNS], T (&totals)[ROWS][1], T neutral, u32 scratch, Combine combine) {
  constexpr int VECTORS = COLUMNS / WIDTH;
  using Row = RowThreads<STRIDE, COUNT, ROWS * VECTORS>;
  EACH(ROWS, COLUMNS) if (j % WIDTH) values[i][j] = combine(values[i][j - 1], values[i][j]);

  // For each vector, the total of the warp's threads in front, and of all the warp's threads.
  T before[ROWS][VECTORS], whole[ROWS][VECTORS];
  EACH(ROWS, VECTORS) before[i][j] = neutral, whole[i][j] = values[i][(j + 1) * WIDTH - 1];
  UNROLL for (int distance = STRIDE; distance < STRIDE * Row::IN_WARP; distance *= 2) EACH(ROWS, VECTORS) {
    T other = exchanged(whole[i][j], distance);
    if (thread_index() & distance) before[i][j] = combine(other, before[i][j]);
    whole[i][j] = combine(whole[i][j], other);
  }

  Row row{scratch};
  if constexpr (Row::WARPS > 1) row.share([&](int n) INLINE { return whole[n / VECTORS][n % VECTORS]; });
  EACH(ROWS, VECTORS) {
    // Adding these up apart from `totals` spares a long row many roundings.
    T earlier = neutral, all = neutral;
    UNROLL for (int warp = 0; warp < Row::WARPS; ++warp) {
      if (warp == row.column() / Row::IN_WARP) earlier = all;
      all = combine(all, Row::WARPS > 1 ? row.template shared<T>(i * VECTORS + j, warp) : whole[i][j]);
    }
    before[i][j] = combine(totals[i][0], combine(earlier, before[i][j]));
    totals[i][0] = combine(totals[i][0], all);
  }
  EACH(ROWS, COLUMNS) values[i][j] = combine(before[i][j / WIDTH], values[i][j]);
}

}  // namespace mlc

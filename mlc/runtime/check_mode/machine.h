// The state of the emulated GPU: one cluster of blocks at a time.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "check_mode.h"

namespace mlc::emulator {

constexpr u32 SHARED_START = 1024, ROW_BYTES = 128;
constexpr u32 RANK_SHIFT = 24;  // A shared address holds the rank of its block from this bit on.

// Threads wait here until enough of them have arrived.
struct Meeting { u32 arrived = 0, round = 0; };

struct Barrier { u32 arrivals, pending, phase = 0; i64 bytes = 0; };

// Who touched a word of shared memory last, and between which barriers.
struct Touch { int thread = -1; u32 block_round, warp_round; };

enum class Row : u8 { UNWRITTEN, IN_FLIGHT, LANDED };

struct QueuedProduct { Product shape; float* d[128]; const u32* a[128]; };

struct Warp { Meeting meeting; u32 syncs = 0, exchanged[2][32]; };

struct Warpgroup {
  Meeting meeting;
  std::deque<QueuedProduct> products;
  u32 finished = 0;
};

struct Block {
  u32 index;
  Meeting everyone, named[16];
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::vector<u8> shared;
  std::vector<Touch> writes, reads;
  std::vector<Row> rows;
  std::map<u32, Barrier> barriers;
};

struct Thread {
  Block* block;
  u32 index;
  bool has_waited_for_previous = false, has_fenced = false, is_done = false;
  u32 products = 0;
  std::vector<u32> committed;  // How many products had been started at each pending commit.
  const u32* watched = nullptr;  // It sleeps until this differs from `seen`.
  u32 seen = 0;
};

// What Python puts in a TensorMap. Strides are in bytes.
struct MapFields { const u8* base; u64 strides[5]; u32 shape[5], box[5], rank, element_bytes; };

struct Copy { Block* block; u32 destination, barrier; MapFields map; int at[5]; };

extern Thread* current;
extern std::vector<Block> cluster;
extern std::deque<Copy> copies;


void sleep_while_equal(const u32& watched, u32 seen);

// Returns once `expected` threads have arrived. The last one runs `last` before any goes on.
template <class Last> void meet(Meeting& meeting, u32 expected, bool waits, Last last) {
  if (++meeting.arrived == expected) {
    meeting.arrived = 0;
    last();
    ++meeting.round;
  } else if (waits) {
    sleep_while_equal(meeting.round, meeting.round);
  }
}

u32 own_address(u32 address);
void check_range(const void* address, u64 bytes, bool writes);
void finish_copy(const Copy& copy);

}  // namespace mlc::emulator

// Hopper's asynchronous units: barriers in shared memory, the copy engine and the tensor cores.

#include <cmath>
#include <cstring>

#include "machine.h"

namespace mlc::emulator {

namespace {

Barrier& barrier_of(Block& block, u32 address) {
  auto found = block.barriers.find(own_address(address));
  if (found == block.barriers.end()) fail("race: a barrier is used before it is initialised");
  return found->second;
}

void complete_if_ready(Barrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.arrivals, barrier.published = barrier.told, ++barrier.phase;
}

void arrive(Barrier& barrier) {
  if (barrier.pending == 0) fail("race: a barrier gets more arrivals than its phase expects");
  --barrier.pending;
  complete_if_ready(barrier);
}

// The 128-byte swizzle permutes the eight 16-byte pieces of a row by the row's number.
u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

u32 box_rows(const MapFields& map) {
  u32 rows = 1;
  for (u32 dim = 1; dim < map.rank; ++dim) rows *= map.box[dim];
  return rows;
}

// Calls `visit(row, source, first, count)` for the part of each row that is inside the tensor.
template <class Visit> void for_rows_inside(const MapFields& map, const int* at, Visit visit) {
  i64 first = std::max(-i64(at[0]), i64(0)), end = std::min(i64(map.box[0]), i64(map.shape[0]) - at[0]);
  i64 pixel[3] = {at[1], at[2], at[3]};
  for (u32 row = 0; row < box_rows(map) && first < end; ++row) {
    const u8* source = map.base + (at[0] + first) * map.element_bytes;
    bool is_inside = true;
    for (u32 dim = 1, rest = row; dim < map.rank; rest /= map.box[dim++]) {
      i64 position = map.steps[0] ? pixel[dim - 1] + (dim < 3 ? at[3 + dim] : 0) : i64(at[dim]) + rest % map.box[dim];
      is_inside &= position >= 0 && position < map.shape[dim];
      source += position * map.strides[dim];
    }
    if (is_inside) visit(row, source, first * map.element_bytes, (end - first) * map.element_bytes);
    // A filter's positions run across, then down, then on to the next image.
    for (int dim = 0; map.steps[0] && dim < 3; ++dim) {
      pixel[dim] += dim < 2 ? map.steps[dim] : 1;
      if (dim == 2 || pixel[dim] < i64(map.shape[dim + 1]) + map.upper[dim]) break;
      pixel[dim] = map.lower[dim];
    }
  }
}

float to_float(u16 bits, Kind kind) {
  if (kind != Kind::F8) return kind == Kind::BF16 ? bit_cast<float>(u32(bits) << 16) : f16_to_float(bits);
  return (bits & 0x7f) == 0x7f ? NAN : f16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

u32 float_to_f8(float value) {
  float size = std::fmin(std::fabs(value), 448.0f);
  u32 bits = bit_cast<u32>(size), sign = std::signbit(value) << 7;
  if (value != value) return 0x7f;
  if (size < 0x1p-6f) return sign | u32(std::nearbyint(size * 0x1p9f));
  return sign | (bits - 0x3c000000 + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

int depth_of(Kind kind) { return kind == Kind::F8 ? 32 : 16; }

// Reads `count` x 32 bytes through a matrix descriptor into `out[k][count]`.
void read_operand(u64 descriptor, int count, bool transposed, Kind kind, bool is_left, float (*out)[256]) {
  Block& block = *current->block;
  u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  u32 stride = (descriptor >> 32 & 0x3fff) * 16;
  if (descriptor >> 62 != 1) fail("a matrix descriptor does not use the 128-byte swizzle");
  int bytes = 32 / depth_of(kind);
  for (int k = 0; k < depth_of(kind); ++k) {
    for (int i = 0; i < count; ++i) {
      u32 address = start + (transposed ? i / 64 * leading + i % 64 * 2 + k / 8 * stride + k % 8 * ROW_BYTES
                                        : i / 8 * stride + i % 8 * ROW_BYTES + k * bytes);
      if (address / ROW_BYTES >= block.rows.size()) fail("the tensor cores read outside shared memory");
      // A short left operand leaves rows unwritten. They read as NaN.
      if (Row row = block.rows[address / ROW_BYTES]; row != Row::LANDED && !(is_left && row == Row::UNWRITTEN))
        fail("race: the tensor cores read shared memory that is not yet written and fenced");
      const u8* element = &block.shared[swizzled(address)];
      out[k][i] = to_float(bytes == 1 ? *element : *(const u16*)element, kind);
    }
  }
}

void multiply(const QueuedProduct& product) {
  const Product& shape = product.shape;
  static float a[32][256], b[32][256];
  read_operand(shape.b, shape.width, shape.b_transposed, shape.kind, false, b);
  if (!shape.a_registers) read_operand(shape.a, 64, shape.a_transposed, shape.kind, true, a);
  // A thread has rows r and r + 8 of its warp's 16, and a pair of every eight columns.
  for (int row = 0; row < 64; ++row) {
    int first_thread = row / 16 * 32 + row % 8 * 4, lower = row / 8 % 2;
    float sums[256];
    std::memset(sums, 0, shape.width * sizeof(float));
    for (int k = 0; k < depth_of(shape.kind); ++k) {
      float left = a[k][row];
      if (shape.a_registers)
        left = to_float(product.a[first_thread + k % 8 / 2][k / 8 * 2 + lower] >> k % 2 * 16, shape.kind);
      for (int n = 0; n < shape.width; ++n) sums[n] += left * b[k][n];
    }
    for (int quad = 0; quad < 4; ++quad) {
      float* d = product.d[first_thread + quad] + 2 * lower;
      for (int n = 2 * quad; n < shape.width; n += 8, d += 4)
        for (int e = 0; e < 2; ++e) d[e] = sums[n + e] + (shape.accumulate ? d[e] : 0);
    }
  }
}

}  // namespace

void copy_box(u32 destination, const TensorMap* encoded, u32 barrier, const int (&at)[6], int rank, int blocks) {
  destination = own_address(destination);
  Copy copy{current->block, destination, own_address(barrier)};
  std::memcpy(&copy.map, encoded, sizeof copy.map), std::memcpy(copy.at, at, sizeof copy.at);
  const MapFields& map = copy.map;
  if (map.rank != u32(rank)) fail("a copy's rank is not its tensor map's");
  if (map.box[0] * map.element_bytes != ROW_BYTES) fail("a box must be 128 bytes wide");
  if (destination % (8 * ROW_BYTES)) fail("a swizzled box must start at a multiple of 1024 bytes");
  if (at[0] * map.element_bytes % 16) fail("a box must start at a multiple of 16 bytes in its row");
  for_rows_inside(map, at, [](u32, const u8* source, u64, u64 bytes) { check_range(source, bytes, false); });
  for (int target = 0; target < blocks; ++target) {
    if (blocks > 1) copy.block = &cluster.at(target);
    barrier_of(*copy.block, barrier);
    for (u32 row = destination / ROW_BYTES; row < destination / ROW_BYTES + box_rows(map); ++row) {
      if (row >= copy.block->shared.size() / ROW_BYTES) fail("a copy writes outside shared memory");
      if (copy.block->rows[row] == Row::IN_FLIGHT) fail("race: two copies write the same shared memory");
      copy.block->rows[row] = Row::IN_FLIGHT;
    }
    copies.push_back(copy);
  }
}

void finish_copy(const Copy& copy) {
  Block& block = *copy.block;
  u32 rows = box_rows(copy.map);
  std::memset(&block.shared[copy.destination], 0, rows * ROW_BYTES);
  std::fill_n(&block.rows[copy.destination / ROW_BYTES], rows, Row::LANDED);
  for_rows_inside(copy.map, copy.at, [&](u32 row, const u8* source, u64 first, u64 bytes) {
    for (u64 done = 0; done < bytes; done += 16)
      std::memcpy(&block.shared[swizzled(copy.destination + row * ROW_BYTES + first + done)], source + done,
                  std::min(bytes - done, u64(16)));
  });
  Barrier& barrier = block.barriers.at(copy.barrier);
  barrier.bytes -= rows * ROW_BYTES;
  complete_if_ready(barrier);
}

void start_product(const Product& product) {
  Warpgroup& group = current->block->warpgroups[current->index / 128];
  if (!current->has_fenced) fail("race: a product starts without a wgmma fence");
  u32 position = current->products++ - group.finished;
  if (position == group.products.size()) group.products.emplace_back().shape = product;
  QueuedProduct& queued = group.products[position];
  if (queued.shape.a != product.a || queued.shape.b != product.b) fail("a warpgroup's threads disagree on a product");
  queued.d[current->index % 128] = product.d, queued.a[current->index % 128] = product.a_registers;
}

void finish_products(int pending) {
  Warpgroup& group = current->block->warpgroups[current->index / 128];
  auto& committed = current->committed;
  u32 due = 0;
  for (; int(committed.size()) > pending; committed.erase(committed.begin())) due = committed.front();
  current->has_fenced = false;
  meet(group.meeting, 128, true, [&] {
    for (; group.finished < due; ++group.finished, group.products.pop_front()) multiply(group.products.front());
  });
}

u16 float_to_bf16(float value) {
  u32 bits = bit_cast<u32>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

u16 float_to_f16(float value) {
  u32 bits = bit_cast<u32>(value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
  if (size >= 0x477ff000) return sign | (size > 0x7f800000 ? 0x7fff : 0x7c00);
  if (size < 0x38800000) return sign | u32(std::nearbyint(std::fabs(value) * 0x1p24f));
  return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
}

}  // namespace mlc::emulator

namespace mlc {

using namespace emulator;

float f16_to_float(u16 bits) {
  u32 size = bits & 0x7fff, sign = u32(bits & 0x8000) << 16;
  if (size < 0x400) return bit_cast<float>(sign | bit_cast<u32>(size * 0x1p-24f));
  return bit_cast<float>(sign | ((size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000)));
}

u32 pack_f8(float low, float high) { return float_to_f8(low) | float_to_f8(high) << 8; }

void barrier_init(u32 barrier, u32 arrivals) {
  access_shared(barrier, 8, true);
  current->block->barriers[own_address(barrier)] = {arrivals, arrivals};
}

void barrier_arrive(u32 address) {
  Barrier& barrier = barrier_of(*current->block, address);
  barrier.told.learn(current_warp().known);
  arrive(barrier);
}

void barrier_arrive_at(u32 barrier, u32 rank) { arrive(barrier_of(cluster.at(rank), barrier)); }

void barrier_expect(u32 barrier, u32 bytes) {
  barrier_of(*current->block, barrier).bytes += bytes;
  barrier_arrive(barrier);
}

void barrier_wait(u32 address, u32 parity) {
  access_shared(address, 8, false);
  Barrier& barrier = barrier_of(*current->block, address);
  while (barrier.phase % 2 == parity) sleep_while_equal(barrier.phase, barrier.phase);
  current_warp().known.learn(barrier.published);
}

void fence_for_async_reads() {
  for (u32 row : current->unfenced)
    if (current->block->rows[row] == Row::UNFENCED) current->block->rows[row] = Row::LANDED;
  current->unfenced.clear();
}

void wgmma_fence() { current->has_fenced = true; }
void wgmma_commit() { current->committed.push_back(current->products); }

}  // namespace mlc

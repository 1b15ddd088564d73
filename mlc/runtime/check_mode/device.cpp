// The emulator as the device of an exported model. All work is done by the time that it is queued.
#include "device.h"

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "machine.h"

namespace mlc::host::device {

using Clock = std::chrono::steady_clock;
using Graph = std::vector<Launch>;

struct Function { void (*entry)(void**); u32* bad_index; };

void* open(int, int) { return nullptr; }
Handle enter(void*) { return {}; }

// The bytes read as NaN, so a use of something that was never written shows.
static void* allocate(void*, size_t bytes) {
  void* memory;
  return posix_memalign(&memory, 256, bytes) ? nullptr : memset(memory, 255, bytes);
}

const mlc_allocator allocator = {allocate, [](void*, void* memory) { free(memory); }, nullptr};

bool can_reach(const void*) { return true; }
void copy(void* to, const void* from, size_t bytes) { std::copy_n((const char*)from, bytes, (char*)to); }
void clear(void*, size_t) {}
Handle shared_word() { return std::make_shared<u32>(); }

Handle event(bool) { return std::make_shared<Clock::time_point>(); }
static auto& time_of(const Handle& event) { return *static_cast<Clock::time_point*>(event.get()); }
void record(const Handle& event, void*) { time_of(event) = Clock::now(); }
void follow(const Handle&, void*) {}
void wait(const Handle&, bool) {}
bool is_capturing(void*) { return false; }

float milliseconds(const Handle& start, const Handle& end) {
  return std::chrono::duration<float, std::milli>(time_of(end) - time_of(start)).count();
}

Handle load(const Kernel& kernel, void* bad_index) {
  return std::make_shared<Function>(Function{(void (*)(void**))kernel.code, (u32*)bad_index});
}

static emulator::MapFields encode(const Map& map, const char* address) {
  emulator::MapFields fields{(const u8*)address + map.offset_bytes, {u64(map.element_bytes)}};
  fields.rank = map.shape.size(), fields.element_bytes = map.element_bytes;
  std::ranges::copy(map.pitch_bytes, fields.strides + 1);
  std::ranges::copy(map.shape, fields.shape), std::ranges::copy(map.box, fields.box);
  for (size_t i = 0; i < map.corners.size() / 2; ++i)
    fields.lower[i] = map.corners[i], fields.upper[i] = map.corners[2 + i], fields.steps[i] = map.steps[1 + i];
  return fields;
}

void launch(const Launch& launch, void*) {
  const Kernel& kernel = launch.kernel;
  std::vector<void*> parameters;
  std::vector<emulator::Range> ranges;
  std::deque<TensorMap> maps;
  for (size_t i = 0, inputs = kernel.input_bytes.size(); i < launch.addresses.size(); ++i) {
    u64 bytes = i < inputs ? kernel.input_bytes[i] : kernel.output_bytes[i - inputs];
    ranges.push_back({(u8*)launch.addresses[i], bytes, i >= inputs});
    parameters.push_back((void*)&launch.addresses[i]);
  }
  for (auto& extra : kernel.extras) {
    auto* map = std::get_if<Map>(&extra);
    if (map) new (&maps.emplace_back()) auto(encode(*map, launch.addresses[map->buffer]));
    parameters.push_back(map ? (void*)&maps.back() : (void*)&std::get<Size>(extra));
  }
  auto [entry, bad_index] = *static_cast<Function*>(launch.function);
  emulator::Launch request{entry, parameters.data(), ranges.data(), u32(ranges.size()), u32(kernel.blocks),
                           kernel.threads, kernel.shared_bytes, kernel.cluster, bad_index};
  static std::mutex running;
  std::lock_guard lock(running);
  const char* failure = emulator::mlc_launch(&request);
  require<MLC_DEVICE_ERROR>(!failure, kernel.name, ": ", failure);
}

Handle make_graph(const Graph& launches) { return std::make_shared<Graph>(launches); }
void update(const Handle& graph, size_t position, const Launch& launch) { static_cast<Graph*>(graph.get())->at(position) = launch; }

void replay(const Handle& graph, void* stream) {
  for (const Launch& each : *static_cast<Graph*>(graph.get())) launch(each, stream);
}

}  // namespace mlc::host::device

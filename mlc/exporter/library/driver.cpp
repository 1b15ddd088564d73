// The device as the CUDA driver, which is opened at run time. The numbers are those of cuda.h.
#include <dlfcn.h>

#include "device.h"

#ifndef TRY  // Each argument must have its parameter's size. A test checks that against cuda.h.
#define TRY(name, ...) call([] { static void* const f = find(#name); return f; }(), __VA_ARGS__)
#endif
#define CU(name, ...) check(TRY(name, __VA_ARGS__), #name)
#define GET(Type, name, ...) [&] { Type got; CU(name, &got, __VA_ARGS__); return got; }()
#define OWN(object, destroy) Handle(object, [](void* owned) { TRY(destroy, owned); })

namespace mlc::host::device {

enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_FOUND = 500 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, DEVICE_POINTER = 3, SWIZZLE_128B = 3 };
enum { DISABLE_TIMING = 2, DEVICEMAP = 2, PROGRAMMATIC = 1 };
enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6, MAX_DYNAMIC_SHARED_SIZE_BYTES = 8 };

static void* find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  require<MLC_UNSUPPORTED>(library, "the NVIDIA driver, libcuda.so.1, cannot be opened");
  require<MLC_UNSUPPORTED>(dlsym(library, name), "the NVIDIA driver is too old: it lacks ", name);
  return dlsym(library, name);
}

template <class... Arguments> static int call(void* function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

static void check(int result, const char* function) {
  if (!result) return;
  const char* cause = nullptr;
  TRY(cuGetErrorString, result, &cause);
  int status = result == NO_DEVICE || result == INVALID_DEVICE ? MLC_UNSUPPORTED : MLC_DEVICE_ERROR;
  throw Error{result == OUT_OF_MEMORY ? MLC_OUT_OF_MEMORY : status,
              text(function, ": ", cause ? cause : "unknown error")};
}

void* open(int number, int arch) {
  CU(cuInit, 0);
  int gpu = GET(int, cuDeviceGet, number);
  int major = GET(int, cuDeviceGetAttribute, CAPABILITY_MAJOR, gpu);
  int found = 10 * major + GET(int, cuDeviceGetAttribute, CAPABILITY_MINOR, gpu);
  require<MLC_UNSUPPORTED>(major == arch / 10 && found >= arch, "GPU ", number, " is sm_", found,
                           ", and the model was exported for sm_", arch);
  return GET(void*, cuDevicePrimaryCtxRetain, gpu);  // For good: the caller's memory is in it.
}

Handle enter(void* gpu) {
  CU(cuCtxPushCurrent_v2, gpu);
  return {gpu, [](void* popped) { TRY(cuCtxPopCurrent_v2, &popped); }};
}

// The plain calls wait until the whole device is idle, which a busy server never is.
const mlc_allocator allocator = {
    [](void*, size_t bytes) {
      void* memory = GET(void*, cuMemAllocAsync, bytes, THREAD_STREAM);
      return copy(memory, memory, 0), memory;  // After this wait, any stream may use it.
    },
    [](void*, void* memory) { TRY(cuMemFreeAsync, memory, THREAD_STREAM); }, nullptr};

bool can_reach(const void* memory) {
  void* address;
  return !TRY(cuPointerGetAttribute, &address, DEVICE_POINTER, memory) && address == memory;
}

void copy(void* to, const void* from, size_t bytes) {
  if (bytes) CU(cuMemcpyAsync, to, from, bytes, THREAD_STREAM);
  CU(cuStreamSynchronize, THREAD_STREAM);
}

void clear(void* to, size_t bytes) { CU(cuMemsetD32Async, to, 0, bytes / 4, THREAD_STREAM); }
Handle shared_word() { return OWN(GET(void*, cuMemHostAlloc, 4ul, DEVICEMAP), cuMemFreeHost); }
void record(const Handle& event, void* stream) { TRY(cuEventRecord, event.get(), stream); }
void follow(const Handle& event, void* stream) { CU(cuStreamWaitEvent, stream, event.get(), 0); }

Handle event(bool is_timed) {
  return OWN(GET(void*, cuEventCreate, is_timed ? 0 : DISABLE_TIMING), cuEventDestroy_v2);
}

void wait(const Handle& event, bool may_throw) {
  if (int result = TRY(cuEventSynchronize, event.get()); may_throw) check(result, "a run failed");
}

float milliseconds(const Handle& start, const Handle& end) {
  return GET(float, cuEventElapsedTime, start.get(), end.get());
}

bool is_capturing(void* stream) {
  int status = 0;
  if (stream) CU(cuStreamIsCapturing, stream, &status);
  return status;
}

Handle load(const Kernel& kernel, void* bad_index) {
  Handle module = OWN(GET(void*, cuModuleLoadData, kernel.code), cuModuleUnload);
  void* function = GET(void*, cuModuleGetFunction, module.get(), text("mlc_", kernel.name).c_str());
  CU(cuFuncSetAttribute, function, MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes);
  void* variable;
  int result = TRY(cuModuleGetGlobal_v2, &variable, nullptr, module.get(), "mlc_bad_index");
  if (result != NOT_FOUND) check(result, "cuModuleGetGlobal"), copy(variable, &bad_index, 8);
  return {module, function};
}

static void encode(void* to, const Map& map, char* buffer) {
  // The types 0, 1 and 2 are unsigned integers of 1, 2 and 4 bytes.
  int type = map.element_bytes / 2, rank = map.shape.size(), l2 = map.promoted_bytes / 128 + 1;
  if (map.corners.empty())
    CU(cuTensorMapEncodeTiled, to, type, rank, buffer + map.offset_bytes, map.shape.data(),
       map.pitch_bytes.data(), map.box.data(), map.steps.data(), 0, SWIZZLE_128B, l2, 0);
  else
    CU(cuTensorMapEncodeIm2col, to, type, rank, buffer + map.offset_bytes, map.shape.data(),
       map.pitch_bytes.data(), &map.corners[0], &map.corners[2], map.box[0], map.box[1],
       map.steps.data(), 0, SWIZZLE_128B, l2, 0);
}

struct alignas(128) Parameter { Size words[16]; };
struct Shape { unsigned grid[3], block[3], shared_bytes; };
struct Attribute { int id, padding, value[16]; };
struct Config { Shape shape; void *stream, *attributes; unsigned attribute_count; };
struct Node { void* function; Shape shape; void *parameters, *unused[3]; };
struct Edge { unsigned char from_port, to_port, type, reserved[5]; };
struct Graph { Handle graph, executable; std::vector<void*> nodes; };

// Calls `use` with the launch as the driver takes it.
template <class Use> static void with_node(const Launch& launch, Use use) {
  const Kernel& kernel = launch.kernel;
  std::vector<Parameter> extras(kernel.extras.size());
  std::vector<const void*> table;
  for (auto& address : launch.addresses) table.push_back(&address);
  for (size_t i = 0; i < extras.size(); ++i) {
    auto* map = std::get_if<Map>(&kernel.extras[i]);
    if (map) encode(&extras[i], *map, launch.addresses[map->buffer]);
    table.push_back(map ? extras[i].words : &std::get<Size>(kernel.extras[i]));
  }
  Shape shape{{unsigned(kernel.blocks), 1, 1}, {kernel.threads, 1, 1}, kernel.shared_bytes};
  use(Node{launch.function, shape, table.data(), {}});
}

void launch(const Launch& launch, void* stream) {
  with_node(launch, [&](const Node& node) {
    alignas(8) Attribute overlap{PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}};
    Config config{node.shape, stream, &overlap, launch.kernel.starts_early};
    CU(cuLaunchKernelEx, &config, node.function, node.parameters, nullptr);
  });
}

// Node by node, because during a capture no other thread could synchronise the device.
Handle make_graph(const std::vector<Launch>& launches) {
  auto made = std::make_shared<Graph>(Graph{OWN(GET(void*, cuGraphCreate, 0), cuGraphDestroy)});
  void* graph = made->graph.get();
  for (const Launch& launch : launches)
    with_node(launch, [&](const Node& node) {
      void* added = GET(void*, cuGraphAddKernelNode_v2, graph, nullptr, 0ul, &node);
      Edge edge = launch.kernel.starts_early ? Edge{PROGRAMMATIC, 0, PROGRAMMATIC} : Edge{};
      if (made->nodes.size())
        CU(cuGraphAddDependencies_v2, graph, &made->nodes.back(), &added, &edge, 1ul);
      made->nodes.push_back(added);
    });
  made->executable = OWN(GET(void*, cuGraphInstantiateWithFlags, graph, 0ul), cuGraphExecDestroy);
  return made;
}

void update(const Handle& handle, size_t position, const Launch& launch) {
  auto* graph = static_cast<Graph*>(handle.get());
  with_node(launch, [&](const Node& node) {
    CU(cuGraphExecKernelNodeSetParams_v2, graph->executable.get(), graph->nodes[position], &node);
  });
}

void replay(const Handle& graph, void* stream) {
  CU(cuGraphLaunch, static_cast<Graph*>(graph.get())->executable.get(), stream);
}

}  // namespace mlc::host::device

// A libcuda.so.1 with the prototypes of the real cuda.h, which runs kernels in the emulator.
// Work is done as late as is legal, so memory that is freed too early shows as a bad access.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>

#include "machine.h"

#undef cuEventElapsedTime
#define X(name, cluster) extern "C" void code_##name(void**);
#include "kernels.inc"  // X(name, cluster) for each kernel, and COUNTS of their parameters.
#undef X

using namespace mlc;

struct CUmod_st { std::string name; u32* bad_index = nullptr; };
struct Call { CUmodule module; unsigned blocks, threads, shared; std::vector<TensorMap> values; };
struct CUgraph_st { std::vector<Call> calls; };
struct CUgraphExec_st { std::vector<Call> calls; };
struct CUstream_st { CUgraph capture = nullptr; };

#define X(name, cluster) {"mlc_" #name, {code_##name, cluster}},
static std::map<std::string, std::pair<void (*)(void**), u32>> kernels = {
#include "kernels.inc"
};
static std::map<std::string, std::string> kinds = KINDS;  // 8 for a word, and m for a tensor map.

static std::recursive_mutex mutex;
static std::map<CUdeviceptr, size_t> memory;
static std::deque<std::function<void()>> pending;
static thread_local int depth;

#define EXPECT(holds) ((holds) ? (void)0 : (fprintf(stderr, "mock driver: %s\n", #holds), abort()))
#define API(name, parameters, ...)      \
  extern "C" CUresult name parameters { \
    std::lock_guard lock(mutex);        \
    EXPECT(depth > 0);                  \
    __VA_ARGS__;                        \
    return CUDA_SUCCESS;                \
  }

static void finish() {
  for (; !pending.empty(); pending.pop_front()) pending.front()();
}

static CUgraph capture_of(CUstream stream) { return uintptr_t(stream) > 2 ? stream->capture : nullptr; }

static Call call_of(CUfunction function, unsigned blocks, unsigned threads, unsigned shared, void** values) {
  Call call{CUmodule(function), blocks, threads, shared};
  for (char kind : kinds.at(call.module->name)) memcpy(&call.values.emplace_back(), *values++, kind == 'm' ? 128 : 8);
  return call;
}

static void queue(Call call) {
  pending.push_back([call]() mutable {
    std::vector<void*> table;
    std::vector<emulator::Range> ranges;
    for (TensorMap& value : call.values) table.push_back(&value);
    for (auto [start, bytes] : memory) ranges.push_back({(u8*)start, bytes, true});
    auto [entry, cluster] = kernels.at(call.module->name);
    emulator::Launch launch{entry, table.data(), ranges.data(), u32(ranges.size()), call.blocks,
                            call.threads, call.shared, cluster, call.module->bad_index};
    if (const char* failure = emulator::mlc_launch(&launch)) fprintf(stderr, "mock driver: %s\n", failure), abort();
  });
}

static emulator::MapFields& encode(CUtensorMap* to, int type, u32 rank, void* base, const cuuint64_t* shape, const cuuint64_t* pitches) {
  EXPECT(uintptr_t(to) % 64 == 0 && uintptr_t(base) % 16 == 0 && type <= CU_TENSOR_MAP_DATA_TYPE_UINT32);
  auto& fields = *new (to) emulator::MapFields{(u8*)base, {1u << type}, {}, {}, rank, 1u << type};
  std::copy_n(shape, rank, fields.shape), std::copy_n(pitches, rank - 1, fields.strides + 1);
  return fields;
}

extern "C" {
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult result, const char** text) { return *text = result == 2 ? "out of memory" : "invalid device ordinal", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, number ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = CUcontext(&memory), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return EXPECT(context == CUcontext(&memory)), ++depth, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  int arch = atoi(getenv("MOCK_ARCH") ?: "90");
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? arch / 10 : arch % 10;
  return CUDA_SUCCESS;
}
}

API(cuCtxPopCurrent, (CUcontext*), --depth)
API(cuMemAllocAsync, (CUdeviceptr* made, size_t bytes, CUstream), EXPECT(bytes);
    if (bytes >> 40 || posix_memalign((void**)made, 256, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    memory[*made] = bytes)
API(cuMemFreeAsync, (CUdeviceptr start, CUstream), EXPECT(memory.erase(start)); free((void*)start))
API(cuMemHostAlloc, (void** made, size_t bytes, unsigned), *made = malloc(bytes))
API(cuMemFreeHost, (void* start), free(start))
API(cuPointerGetAttribute, (void* to, CUpointer_attribute, CUdeviceptr address),
    auto next = memory.upper_bound(address);
    if (next == memory.begin() || address >= (--next)->first + next->second) return CUDA_ERROR_INVALID_VALUE;
    *(CUdeviceptr*)to = address)
// A copy does not wait for other streams, so it leaves their work undone.
API(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream), memcpy((void*)to, (void*)from, bytes))
API(cuMemsetD32Async, (CUdeviceptr start, unsigned, size_t count, CUstream), EXPECT(memory.at(start) >= 4 * count))
API(cuStreamSynchronize, (CUstream stream), if (stream != CU_STREAM_PER_THREAD) finish())
API(cuStreamCreate, (CUstream* made, unsigned), *made = new CUstream_st)
API(cuStreamDestroy, (CUstream stream), EXPECT(!stream->capture); delete stream)
API(cuStreamWaitEvent, (CUstream stream, CUevent, unsigned), EXPECT(!capture_of(stream)))
API(cuEventCreate, (CUevent* made, unsigned flags), *made = CUevent(new unsigned(flags)))
API(cuEventDestroy, (CUevent event), delete (unsigned*)event)
API(cuEventRecord, (CUevent, CUstream stream), EXPECT(!capture_of(stream)))
API(cuEventSynchronize, (CUevent), finish())
API(cuEventElapsedTime, (float* ms, CUevent start, CUevent), EXPECT(!*(unsigned*)start); *ms = 0.5)
API(cuModuleLoadData, (CUmodule* made, const void* image), EXPECT(!memcmp(image, "\177ELF", 4)); *made = new CUmod_st)
API(cuModuleUnload, (CUmodule module), delete module)
API(cuModuleGetFunction, (CUfunction* made, CUmodule module, const char* name), module->name = name; *made = CUfunction(module))
API(cuModuleGetGlobal, (CUdeviceptr* found, size_t*, CUmodule module, const char*), *found = CUdeviceptr(&module->bad_index))
API(cuFuncSetAttribute, (CUfunction, CUfunction_attribute, int))

API(cuTensorMapEncodeTiled,
    (CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank, void* base, const cuuint64_t* shape, const cuuint64_t* pitches,
     const cuuint32_t* box, const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill),
    EXPECT(std::count(steps, steps + rank, 1) == rank);
    EXPECT(l2 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B || l2 == CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    std::copy_n(box, rank, encode(to, type, rank, base, shape, pitches).box))
API(cuTensorMapEncodeIm2col,
    (CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank, void* base, const cuuint64_t* shape, const cuuint64_t* pitches,
     const int* lower, const int* upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps, CUtensorMapInterleave,
     CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill),
    auto& fields = encode(to, type, rank, base, shape, pitches);
    fields.box[0] = channels, fields.box[1] = pixels, fields.box[2] = fields.box[3] = 1;
    std::copy_n(lower, 2, fields.lower), std::copy_n(upper, 2, fields.upper), std::copy_n(steps + 1, 2, fields.steps))

API(cuLaunchKernelEx, (const CUlaunchConfig* config, CUfunction function, void** values, void**),
    EXPECT(config->numAttrs == 1 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    EXPECT(config->attrs->value.programmaticStreamSerializationAllowed == 1);
    EXPECT(config->gridDimX && config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1);
    Call call = call_of(function, config->gridDimX, config->blockDimX, config->sharedMemBytes, values);
    if (CUgraph graph = capture_of(config->hStream)) graph->calls.push_back(call);
    else queue(call))
API(cuStreamBeginCapture, (CUstream stream, CUstreamCaptureMode), stream->capture = new CUgraph_st)
API(cuStreamEndCapture, (CUstream stream, CUgraph* made), *made = stream->capture; stream->capture = nullptr)
API(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus* status), *status = CUstreamCaptureStatus(!!capture_of(stream)))
API(cuGraphCreate, (CUgraph* made, unsigned), *made = new CUgraph_st)
API(cuGraphAddKernelNode_v2,
    (CUgraphNode* made, CUgraph graph, const CUgraphNode*, size_t, const CUDA_KERNEL_NODE_PARAMS* new_),
    graph->calls.push_back(call_of(new_->func, new_->gridDimX, new_->blockDimX, new_->sharedMemBytes, new_->kernelParams));
    *made = CUgraphNode(graph->calls.size()))
API(cuGraphAddDependencies_v2,
    (CUgraph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData* edge, size_t count),
    EXPECT(count == 1 && size_t(*to) == size_t(*from) + 1 && edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
    EXPECT(edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC && !edge->to_port))
API(cuGraphInstantiateWithFlags, (CUgraphExec* made, CUgraph graph, unsigned long long), *made = new CUgraphExec_st{graph->calls})
API(cuGraphDestroy, (CUgraph graph), delete graph)
API(cuGraphExecDestroy, (CUgraphExec graph), delete graph)
API(cuGraphLaunch, (CUgraphExec graph, CUstream stream), EXPECT(!capture_of(stream)); for (Call& call : graph->calls) queue(call))
API(cuGraphExecKernelNodeSetParams, (CUgraphExec graph, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* new_),
    EXPECT(!new_->extra && !new_->kern && !new_->ctx);
    graph->calls.at(size_t(node) - 1) = call_of(new_->func, new_->gridDimX, new_->blockDimX, new_->sharedMemBytes, new_->kernelParams))

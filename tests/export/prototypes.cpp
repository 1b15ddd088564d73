// Compiles only if the driver's calls, numbers and structures agree with the real cuda.h.
#include <cuda.h>

#include <cstddef>
#include <type_traits>

template <class T> constexpr bool is_word = !std::is_floating_point_v<T>;

template <class... Parameters, class... Arguments> int typed(CUresult (*)(Parameters...), Arguments...) {
  static_assert(((sizeof(Parameters) == sizeof(Arguments) && is_word<Parameters>) && ...));
  return 0;
}

#define TRY(name, ...) typed(name, __VA_ARGS__)
#include "driver.cpp"

using namespace mlc::host::device;

#define SAME(ours, theirs) static_assert(size_t(ours) == size_t(theirs));
SAME(OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY)
SAME(NO_DEVICE, CUDA_ERROR_NO_DEVICE)
SAME(INVALID_DEVICE, CUDA_ERROR_INVALID_DEVICE)
SAME(NOT_FOUND, CUDA_ERROR_NOT_FOUND)
SAME(CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
SAME(CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
SAME(DEVICE_POINTER, CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
SAME(SWIZZLE_128B, CU_TENSOR_MAP_SWIZZLE_128B)
SAME(PROGRAMMATIC, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)
SAME(DISABLE_TIMING, CU_EVENT_DISABLE_TIMING)
SAME(DEVICEMAP, CU_MEMHOSTALLOC_DEVICEMAP)
SAME(PROGRAMMATIC, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
SAME(PROGRAMMATIC_STREAM_SERIALIZATION, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
SAME(MAX_DYNAMIC_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
SAME(sizeof(Parameter), sizeof(CUtensorMap))
SAME(sizeof(Attribute), sizeof(CUlaunchAttribute))
SAME(offsetof(Attribute, value), offsetof(CUlaunchAttribute, value))
SAME(sizeof(Config), sizeof(CUlaunchConfig))
SAME(offsetof(Config, attribute_count), offsetof(CUlaunchConfig, numAttrs))
SAME(sizeof(Node), sizeof(CUDA_KERNEL_NODE_PARAMS))
SAME(offsetof(Node, parameters), offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams))

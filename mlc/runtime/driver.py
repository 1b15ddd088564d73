"""The few calls that mlc makes to the CUDA driver. Only imported when there is a GPU."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from mlc.errors import KernelError, MissingDependencyError
from mlc.runtime.launches import Argument, Buffer, Launch, TensorMap
from mlc.runtime.toolchain import Binary
from mlc.targets.tensor_maps import promoted_bytes

try:
    from cuda.bindings import driver as _bindings  # pyright: ignore[reportAttributeAccessIssue]
except ImportError as error:
    raise MissingDependencyError("cuda-bindings", "pip install cuda-bindings") from error

cuda: Any = _bindings
ARENA = -1
"""Stands for the arena among the positions of a run's arguments."""
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32"}
_NO_MEMORY = cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_add_edges = getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies)  # Before 13.


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returns after its status."""
    if result[0]:
        kind = torch.OutOfMemoryError if result[0] == _NO_MEMORY else KernelError
        raise kind(f"the CUDA driver reports {result[0].name}")
    return result[1] if len(result) > 1 else None


def _allocating(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """The driver cannot use the memory that PyTorch's allocator holds in reserve."""
    if (result := function(*arguments))[0] == _NO_MEMORY:
        torch.cuda.empty_cache()
        result = function(*arguments)
    return check(result)


@cache
def _primary_context(device: int) -> Any:
    check(cuda.cuInit(0))
    return check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(device))))


class OnDevice:
    """Makes PyTorch's context for a device current, whichever thread this is."""

    def __init__(self, device: int) -> None:
        self.context = _primary_context(device)

    def __enter__(self) -> None:
        check(cuda.cuCtxPushCurrent(self.context))

    def __exit__(self, *exception: object) -> None:
        cuda.cuCtxPopCurrent()


@cache
def load(binary: Binary, device: int) -> Any:
    """The function stays loaded, because a user's captured graph may hold it."""
    with OnDevice(device):
        module = _allocating(cuda.cuModuleLoadData, binary.cubin)
        function = check(cuda.cuModuleGetFunction(module, binary.symbol.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cuda.cuFuncSetAttribute(function, limit, binary.shape.shared_bytes))
        return function


def _encode(view: TensorMap[Buffer], address: int) -> Any:
    size = view.buffer.dtype.itemsize
    if view.corners:
        lower, upper, steps = view.corners
        encode, steps = cuda.cuTensorMapEncodeIm2col, (1, *steps, 1)
        box = [list(lower), list(upper), *view.box[:2]]
    else:
        encode, steps = cuda.cuTensorMapEncodeTiled, [1] * len(view.box)
        box = [[cuda.cuuint32_t(n) for n in view.box]]
    line = promoted_bytes(view.shape[0] * size, view.strides[1] * size)
    # The copy engine only moves bytes, and fills with zeros, so their type does not matter.
    return check(
        encode(
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES[size]}"),
            len(view.shape),
            address + view.offset * size,
            [cuda.cuuint64_t(n) for n in view.shape],
            [cuda.cuuint64_t(n * size) for n in view.strides[1:]],
            *box,
            [cuda.cuuint32_t(n) for n in steps],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{line}B"),
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


class BoundLaunch:
    """A launch with its parameters packed, which can be pointed at other addresses."""

    def __init__(self, launch: Launch[Buffer], binary: Binary, function: Any) -> None:
        self.function, self.starts_early = function, binary.starts_early
        self._parameters = binary.adapt([*launch.inputs, *launch.outputs, *launch.extras])
        self._words = (ctypes.c_int64 * len(self._parameters))()
        start = ctypes.addressof(self._words)
        self._table = (ctypes.c_void_p * len(self._words))(
            *range(start, start + 8 * len(self._words), 8)
        )
        self._maps: dict[int, Any] = {}
        self.uses: dict[int, list[int]] = {}
        """For each argument's position, and for `ARENA`, the parameters that depend on it."""
        for number, parameter in enumerate(self._parameters):
            if isinstance(parameter, int):
                self._words[number] = parameter
            else:
                buffer = parameter.buffer if isinstance(parameter, TensorMap) else parameter
                position = buffer.position if isinstance(buffer, Argument) else ARENA
                self.uses.setdefault(position, []).append(number)

        self.config, self.node = cuda.CUlaunchConfig(), cuda.CUDA_KERNEL_NODE_PARAMS()
        for shape in (self.config, self.node):
            shape.gridDimX, shape.blockDimX = launch.blocks, binary.shape.threads
            shape.gridDimY = shape.gridDimZ = shape.blockDimY = shape.blockDimZ = 1
            shape.sharedMemBytes = binary.shape.shared_bytes
        self.node.func, self.node.kernelParams = function, ctypes.addressof(self._table)
        if binary.starts_early:
            overlap = cuda.CUlaunchAttribute()
            overlap.id = (
                cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            overlap.value.programmaticStreamSerializationAllowed = 1
            self.config.attrs, self.config.numAttrs = [overlap], 1

    def point(self, position: int, base: int) -> None:
        for number in self.uses[position]:
            parameter: Any = self._parameters[number]
            is_map = isinstance(parameter, TensorMap)
            buffer = parameter.buffer if is_map else parameter
            address = base + buffer.offset
            if not is_map:
                self._words[number] = address
            elif number in self._maps:
                start = address + parameter.offset * buffer.dtype.itemsize
                check(cuda.cuTensorMapReplaceAddress(self._maps[number], start))
            else:
                encoded = _encode(parameter, address)
                self._table[number] = encoded.getPtr()
                self._maps[number] = encoded  # Last, in case this is interrupted.

    def launch(self, stream: int) -> None:
        self.config.hStream = stream
        check(cuda.cuLaunchKernelEx(self.config, self.function, ctypes.addressof(self._table), 0))


class Graph:
    """The launches as one CUDA graph.

    It is built node by node. During a capture, no other thread could synchronise the device.
    """

    def __init__(self, launches: Sequence[BoundLaunch]) -> None:
        graph = self._owned(check(cuda.cuGraphCreate(0)), cuda.cuGraphDestroy)
        self._nodes = {x: check(cuda.cuGraphAddKernelNode(graph, [], 0, x.node)) for x in launches}
        for before, launch in pairwise(launches):
            edge = cuda.CUgraphEdgeData()
            if launch.starts_early:
                edge.type = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
                edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            check(_add_edges(graph, [self._nodes[before]], [self._nodes[launch]], [edge], 1))
        executable = _allocating(cuda.cuGraphInstantiate, graph, 0)
        self._executable = self._owned(executable, cuda.cuGraphExecDestroy)

    def _owned(self, handle: Any, destroy: Callable[[Any], object]) -> Any:
        weakref.finalize(self, _destroy, destroy, handle, os.getpid()).atexit = False
        return handle

    def update(self, launch: BoundLaunch) -> None:
        """Later replays use the launch's present parameters. Those under way are not affected."""
        check(
            cuda.cuGraphExecKernelNodeSetParams(self._executable, self._nodes[launch], launch.node)
        )

    def launch(self, stream: int) -> None:
        check(cuda.cuGraphLaunch(self._executable, stream))


def _destroy(destroy: Callable[[Any], object], handle: Any, process: int) -> None:
    """The collector may call this in a forked child, or in the middle of a user's capture."""
    if process == os.getpid():
        exchange = cuda.cuThreadExchangeStreamCaptureMode
        _, mode = exchange(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            destroy(handle)
        finally:
            exchange(mode)


current_stream: Callable[[int], int] = torch._C._cuda_getCurrentRawStream  # pyright: ignore


def is_capturing(stream: int) -> bool:
    # The legacy default stream cannot be captured.
    return stream != 0 and bool(check(cuda.cuStreamIsCapturing(stream)))

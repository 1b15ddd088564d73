"""A CUDA driver that runs nothing, and records the addresses that each launch was given."""

import ctypes
import itertools
from collections import Counter
from types import SimpleNamespace

from cuda.bindings import driver as bindings

OK = bindings.CUresult.CUDA_SUCCESS
NO_MEMORY = bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY
PARAMETERS = 3


def _read(table):
    pointers = (ctypes.c_void_p * PARAMETERS).from_address(int(table))
    return tuple(ctypes.c_int64.from_address(pointer).value for pointer in pointers)


class MockDriver:
    """Types are the real ones. A tensor map is just its address, and so reads like a pointer."""

    def __init__(self):
        self.launched, self.contexts, self.edges = [], [], []
        self.graphs, self.executables = {}, {}
        self.capturing, self.full = set(), Counter()
        """`full` says how many more calls of each function find no memory."""
        self._handles = itertools.count(1)

    def __getattr__(self, name):
        if name in ("cuInit", "cuFuncSetAttribute"):
            return lambda *_: (OK,)
        if name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuThreadExchangeStreamCaptureMode"):
            return lambda value: (OK, value)
        assert not name[2].isupper() or name.startswith("CU"), f"the mock lacks {name}"
        return getattr(bindings, name)

    def _made(self, function, handles=None, value=None):
        if self.full[function]:
            self.full[function] -= 1
            return NO_MEMORY, None
        handle = next(self._handles)
        if handles is not None:
            handles[handle] = value
        return OK, handle

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuModuleLoadData(self, cubin):
        return self._made("load")

    def cuModuleGetFunction(self, module, symbol):
        return OK, module

    def cuStreamIsCapturing(self, stream):
        return OK, stream in self.capturing

    def cuTensorMapEncodeTiled(self, kind, rank, address, *_):
        word = ctypes.c_int64(address)
        return OK, SimpleNamespace(word=word, getPtr=lambda: ctypes.addressof(word))

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        tensor_map.word.value = address
        return (OK,)

    def cuLaunchKernelEx(self, config, function, table, extra):
        self.launched.append((self.contexts[-1], int(config.hStream), _read(table)))
        return (OK,)

    def cuGraphCreate(self, flags):
        return self._made("create", self.graphs, [])

    def cuGraphAddKernelNode(self, graph, dependencies, count, node):
        self.graphs[graph].append(_read(node.kernelParams))
        return OK, len(self.graphs[graph]) - 1

    def cuGraphAddDependencies(self, graph, sources, targets, edges, count):
        self.edges += [(a, b, e.type, e.from_port) for a, b, e in zip(sources, targets, edges)]
        return (OK,)

    def cuGraphInstantiate(self, graph, flags):
        return self._made("instantiate", self.executables, [*self.graphs[graph]])

    def cuGraphExecKernelNodeSetParams(self, executable, position, node):
        self.executables[executable][position] = _read(node.kernelParams)
        return (OK,)

    def cuGraphLaunch(self, executable, stream):
        self.launched += [(self.contexts[-1], stream, x) for x in self.executables[executable]]
        return (OK,)

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    def cuGraphExecDestroy(self, executable):
        del self.executables[executable]

"""What an emitted host program imports."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards  # pyright: ignore[reportAttributeAccessIssue]
from torch.utils._pytree import tree_leaves

from mlc.errors import ArgumentError, UnsupportedError
from mlc.runtime import timing
from mlc.runtime.folded import Once
from mlc.runtime.kernels import Kernels
from mlc.runtime.launches import Argument, Buffer, Launch, Temporary, TensorMap, arena_bytes
from mlc.runtime.tensors import flat, has_strides, is_lazy, random_tensor, restrided
from mlc.torch_internals import is_graph_retained

__all__ = [
    "Kernels",
    "Launch",
    "Launches",
    "Once",
    "Temporary",
    "TensorMap",
    "alias",
    "allocator",
    "benchmark",
    "contiguous",
    "laid_out",
    "operator",
    "part",
    "reuse",
    "view",
    "with_strides",
]

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
_MOST_REPLAYS = 64
_data_ptr = Tensor.data_ptr
_fast: Any = guards


class Launches:
    """A run of launches with no other work between them.

    `describe` takes the sizes, then a stand-in for each tensor, and returns the launches.
    """

    def __init__(self, kernels: Kernels, describe: Callable[..., list[Launch[Buffer]]]) -> None:
        self.kernels, self.describe = kernels, describe
        self._replays: dict[tuple[object, ...], Any] = {}

    @classmethod
    def of(cls, kernels: Kernels) -> Callable[[Callable[..., list[Launch[Buffer]]]], "Launches"]:
        return partial(cls, kernels)

    def plan(self, sizes: tuple[int, ...], tensors: Sequence[Tensor]) -> list[Launch[Buffer]]:
        arguments = (Argument(position, tensor.dtype) for position, tensor in enumerate(tensors))
        launches = [launch for launch in self.describe(*sizes, *arguments) if launch.blocks > 0]
        for launch in launches:
            if any(isinstance(x, TensorMap) and 0 in x.shape for x in launch.extras):
                raise ArgumentError(
                    f"{launch.kernel} would sum over a dynamic size of 0, which the tensor cores "
                    "cannot; lower the model again with that size fixed"
                )
        return launches

    def __call__(
        self, device: torch.device, sizes: tuple[int, ...], tensors: Sequence[Tensor]
    ) -> None:
        run = self._run_on_gpu if device.index is not None else self._run_on_cpu
        if run(device, sizes, tensors):
            return
        # Kernels use 16-byte accesses, and PyTorch does not promise that an input is aligned.
        aligned = [flat(t).clone() if t.data_ptr() % 16 else t for t in tensors]
        run(device, sizes, aligned)
        outputs = (x for launch in self.plan(sizes, tensors) for x in launch.outputs)
        written = {x.position for x in outputs if isinstance(x, Argument)}
        for position, (tensor, copy) in enumerate(zip(tensors, aligned)):
            if copy is not tensor and position in written:
                tensor.data.copy_(copy.as_strided(tensor.shape, tensor.stride()))

    def _run_on_gpu(
        self, device: torch.device, sizes: tuple[int, ...], tensors: Sequence[Tensor]
    ) -> bool:
        driver, replay = _gpu_modules()
        stream = driver.current_stream(device.index)
        key = (device.index, stream, sizes)
        is_captured = driver.is_capturing(stream)
        found = None if is_captured else self._replays.get(key)
        if found is None:
            # A user's graph gets an arena from its own pool, and plain launches.
            arena = (
                replay.Arena(device.index) if is_captured else replay.Arena.of(device.index, stream)
            )
            launches, kernels = self.plan(sizes, tensors), self.kernels.for_sizes(sizes).on(device)
            found = replay.Replays(partial(replay.Replay, launches, kernels, arena, stream))
            if not is_captured:  # A new dict, because other threads may be reading the old one.
                newest = [*self._replays.items(), (key, found)][-_MOST_REPLAYS:]
                self._replays = dict(newest)
        return found.run([*map(_data_ptr, tensors)])

    def _run_on_cpu(
        self, device: torch.device, sizes: tuple[int, ...], tensors: Sequence[Tensor]
    ) -> bool:
        if any(tensor.data_ptr() % 16 for tensor in tensors):
            return False
        kernels, launches = self.kernels.for_sizes(sizes).on(device), self.plan(sizes, tensors)
        # These bytes read as NaN, so a use of something that was never written shows.
        arena = torch.full((arena_bytes(launches),), 255, dtype=torch.uint8, device=device)

        def memory(buffer: Buffer) -> Tensor:
            if isinstance(buffer, Argument):
                start = buffer.offset // buffer.dtype.itemsize
                return flat(tensors[buffer.position])[start:][: buffer.length]
            return arena[buffer.offset : buffer.end].view(buffer.dtype)

        for launch in launches:
            kernels[launch.kernel](launch.with_buffers(memory))
        return True


@cache
def _gpu_modules() -> tuple[Any, Any]:
    from mlc.runtime import driver, replay

    return driver, replay


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """A function from a shape, strides and a dtype to a new tensor."""
    if device.index is not None and device.index == torch._C._cuda_getDevice():
        return _fast._empty_strided_cuda
    return lambda shape, steps, dtype: torch.empty_strided(shape, steps, dtype=dtype, device=device)


def view(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


part: Callable[..., Tensor] = _fast._reinterpret_tensor
"""As `view`, but faster, since autograd does not learn that the two share memory."""


def alias(tensor: Tensor) -> Tensor:
    """Takes the tensor's place, so that any other holder of it shows as a user of its memory."""
    return part(tensor, tuple(tensor.shape), tensor.stride(), 0)


def _users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def reuse(
    old: Tensor, shape: tuple[int, ...], steps: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """A tensor in the memory of an `alias`, or a new one if anything may read that again."""
    new = partial(old.new_empty_strided, dtype=dtype)
    is_free = _users(old) == _users(new((), ())) and old.untyped_storage().resizable()
    return part(old, shape, steps, 0) if is_free and not is_graph_retained() else new(shape, steps)


@cache
def operator(name: str) -> Callable[..., Any]:
    namespace, packet, overload = name.split(".")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except AttributeError:
        raise UnsupportedError(f"PyTorch has no operator {name}; import what defines it") from None


def laid_out(results: Any, layouts: Sequence[Layout]) -> list[Tensor]:
    """The tensors that an operator returned, copied if their strides are not the expected ones."""
    tensors = (
        [results]
        if isinstance(results, Tensor)
        else [t for t in tree_leaves(results) if t is not None]
    )
    for number, (tensor, (shape, strides, dtype)) in enumerate(zip(tensors, layouts, strict=True)):
        if tensor.shape != shape or tensor.dtype != dtype:
            if 0 not in shape and tensor.numel():
                raise UnsupportedError(
                    f"an operator gave {tensor.dtype}{list(tensor.shape)}, not {dtype}{list(shape)}"
                )
            tensors[number] = tensor.new_empty_strided(shape, strides, dtype=dtype).zero_()
        elif is_lazy(tensor):
            tensors[number] = restrided(tensor, strides)
        elif tensor.stride() != strides:
            tensors[number] = with_strides(tensor, strides).as_strided(shape, strides)
    return tensors


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    is_right = tensor.stride() == strides or has_strides(tensor, strides)
    return tensor if is_right else restrided(tensor, strides)


def contiguous(*tensors: Tensor) -> Sequence[Tensor]:
    is_right = all(map(Tensor.is_contiguous, tensors))
    return tensors if is_right else [tensor.contiguous() for tensor in tensors]


def benchmark(
    main: Callable[..., Any], examples: Sequence[Layout | int], boxed: bool = False
) -> None:
    device = timing.default_device()
    generator = torch.Generator().manual_seed(0)
    args = [x if isinstance(x, int) else random_tensor(*x, generator, device) for x in examples]
    time = timing.milliseconds(lambda: main(device, *([[*args]] if boxed else args)), device)
    print(f"{time:.4f} ms on {timing.device_name(device)}")

"""Describes a graph from Dynamo for a cache key, and stores what AOTAutograd has made of it.

The stored form is that of PyTorch's own cache. Its key takes longer to compute than a whole warm
start, and leaves out things that mlc depends on, such as the bounds of sizes.
"""

import enum
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import EllipsisType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch._decomp import decomposition_table
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch._subclasses.fake_tensor import extract_tensor_metadata
from torch.fx.experimental import _config as shapes_config
from torch.fx.node import map_aggregate
from torch.utils._device import DeviceContext

from mlc.importers.torch_hooks.aot import Traced, unwrapped
from mlc.importers.torch_hooks.dynamo import real_tensors

_SWITCHES = """
    cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_enabled sdp_priority_order
    flash_sdp_enabled mem_efficient_sdp_enabled cudnn_sdp_enabled math_sdp_enabled
    math_sdp_allow_fp16_bf16_reduction cublas_allow_fp16_accumulation
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
    deterministic_algorithms deterministic_algorithms_warn_only
    deterministic_fill_uninitialized_memory
"""
_NEWER_SWITCHES = ("fa3_sdp_enabled", "fa4_sdp_enabled", "cudnn_depthwise_kernel")
"""PyTorch 2.11 lacks some of these."""
_LIBRARIES = ("torch", "_operator", "operator", "math", "builtins")
_SELF_CONTAINED = ("tag_activation_checkpoint", "autograd_function_apply")
"""The higher-order operators whose subgraphs say all that they do."""
_LITERALS = (
    *(fx.Node, int, float, complex, str, type(None), EllipsisType, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_Bypass = autograd_cache.BypassAOTAutogradCache


class Storable(OutputCode):
    """What a compiler returns if the graph may be stored. It must pickle."""

    def __init__(self, load: Callable[[], Callable[[list[Any]], Any]]) -> None:
        self._load, self._boxed_call = load, True
        self.run = load()

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {"_load": self._load, "_boxed_call": True}

    def __deepcopy__(self, _: object) -> "Storable":
        return self

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        self.run = self._load()


def describe(module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """All that tracing depends on, or `None` if that includes code that is not PyTorch's."""
    try:
        return repr([_settings(), _sizes(), _inputs(module, inputs), _graphs(module)])
    except _Bypass:
        return None


def _require(holds: object) -> None:
    if not holds:
        raise _Bypass


def _settings() -> list[object]:
    context, backends = TracingContext.try_get(), torch.backends
    _require(context and not context.fakify_first_call)
    _require(autograd_cache.should_use_local_autograd_cache())
    _require(not torch._C._are_functorch_transforms_active())
    modes = torch.overrides._get_current_function_mode_stack()
    _require(all(isinstance(mode, DeviceContext) for mode in modes))
    _require(all(_is_pytorchs(f) for op, f in decomposition_table.items() if _is_stock(op)))
    return [
        (sys.version, torch.__version__, torch.version.git_version, torch.version.cuda),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        (torch.get_default_dtype(), [mode.device for mode in modes]),  # pyright: ignore
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        torch.is_autocast_cache_enabled(),
        [getattr(torch._C, f"_get_{name}")() for name in _SWITCHES.split()],
        [getattr(torch._C, f"_get_{name}", lambda: None)() for name in _NEWER_SWITCHES],
        [x.fp32_precision for x in (backends.cuda.matmul, backends.cudnn.conv)],  # pyright: ignore
        [c.get_config_copy() for c in (config, shapes_config)],
        torch.compiler.config.cache_key_tag,
    ]


def _environment() -> Any:
    return TracingContext.get().fake_mode.shape_env  # pyright: ignore[reportOptionalMemberAccess]


def _sizes() -> list[object]:
    """With the example's values, because schedules are chosen for them."""
    known = _environment()
    tables = known.backed_var_to_val, known.var_to_range, known.replacements
    return [
        [sorted(map(str, table.items())) for table in (*tables, known.var_to_hint_override)],
        sorted({str(guard.expr) for guard in known.guards}),
        known.settings,
        sorted(TensorifyState.force_specializations),
    ]


def _inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> list[object]:
    storages: dict[int, int] = {}

    def facts(node: fx.Node, given: Any) -> object:
        if isinstance(given, int | torch.SymInt):
            return given
        example = node.meta.get("example_value")
        _require(type(given) in (Tensor, nn.Parameter) and isinstance(example, Tensor))
        _require(given.layout == torch.strided and not given.is_nested)
        assert isinstance(example, Tensor)
        return (
            [extract_tensor_metadata(x) for x in (given, given._base) if x is not None],
            (example.shape, example.stride(), example.storage_offset()),
            (type(given), given.is_leaf, given.is_leaf and given.grad_dtype),
            node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"),
            storages.setdefault(given.untyped_storage()._cdata, len(storages)),
        )

    return list(map(facts, module.graph.find_nodes(op="placeholder"), inputs))


def _graphs(root: fx.GraphModule) -> list[object]:
    found: list[object] = []
    devices: set[torch.device] = set()
    modules: Any = root.named_modules()
    for name, module in modules:
        _require(isinstance(module, fx.GraphModule) and "_checkpoint_context_fn" not in module.meta)
        found.append(name)
        for node in module.graph.nodes:
            arguments = node.args, node.kwargs
            map_aggregate(arguments, lambda x: _require(isinstance(x, _LITERALS)))
            notes = node.meta.get("custom"), node.meta.get("memory_budget")
            found.append((node, node.op, _target(node), arguments, notes))
            if isinstance(example := node.meta.get("example_value"), Tensor) and example.is_cuda:
                devices.add(example.device)
    for device in sorted(devices, key=str):
        gpu = torch.cuda.get_device_properties(device)
        found.append((device, gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count))
    return found


def _target(node: Any) -> str:
    target = node.target
    if node.op == "get_attr":
        _require(isinstance(getattr(node.graph.owning_module, target, None), fx.GraphModule))
    elif isinstance(target, torch._ops.HigherOrderOperator):
        _require(target.name() in _SELF_CONTAINED)
        return target.name()
    elif isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        _require(_is_stock(target))
    elif node.op == "call_function":
        _require(_is_pytorchs(target) and hasattr(target, "__qualname__"))
        autograd_cache.check_node_safe(node)
        return f"{target.__module__}.{target.__qualname__}"
    elif node.op == "call_method":
        # A subclass or the user may have added it.
        _require(hasattr(torch._C.TensorBase, target) or _is_pytorchs(vars(Tensor).get(target)))
    return str(target)


def _is_stock(operator: object) -> bool:
    """The shapes and gradients of a custom operator are given by the user's code."""
    return str(operator).startswith(("aten.", "prims."))


def _is_pytorchs(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _LIBRARIES


@dataclass
class _Stored:
    entry: Any = None
    written: list[int] | None = None
    counted: list[int] | None = None
    guards: list[Any] = field(default_factory=list)
    """Those that tracing has added. With the same key, the example satisfies them."""
    specialized: set[str] | None = None
    """The floats that Dynamo has to make constants of, if it has to start again."""


def load(path: Path) -> Traced | None:
    try:
        with real_tensors():
            stored: _Stored = pickle.loads(path.read_bytes())
    except OSError:  # Another process has just removed it.
        return None
    if stored.specialized is not None:
        TensorifyState.force_specializations.update(stored.specialized)
        raise TensorifyScalarRestartAnalysis
    for guard in stored.guards:
        holds = _environment().evaluate_expr(guard)
        assert holds, guard
    with real_tensors():
        if stored.counted is None:
            return Traced(deserialize_bundled_cache_entry(stored.entry), stored.written)
        (compiled := stored.entry.compiled_fw.result).post_compile()
        return Traced(unwrapped(compiled.run, stored.counted), stored.written)


def trace_and_save(trace: Callable[[], Traced], save: Callable[[bytes], object]) -> Traced:
    """Saves nothing if a compiler's result is not `Storable`, or a guard could not be restored."""
    known, aliasing = _environment(), TracingContext.get().guards_context.aotautograd_guards
    count, before = len(known.guards), (len(aliasing), known.num_deferred_runtime_asserts)
    try:
        with _entries_collected() as entries:
            traced = trace()
    except TensorifyScalarRestartAnalysis:
        save(pickle.dumps(_Stored(specialized=TensorifyState.force_specializations)))
        raise
    is_plain = before == (len(aliasing), known.num_deferred_runtime_asserts)
    if entries and is_plain and traced.written is not None:
        guards = [guard.expr for guard in known.guards[count:]]
        stored = _Stored(entries[0], traced.written, traced.counted, guards)
        try:
            with real_tensors():
                content = pickle.dumps(stored)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            return traced
        save(content)
    return traced


@contextmanager
def _entries_collected() -> Iterator[list[Any]]:
    cache: Any = autograd_cache.AOTAutogradCache
    entries, save, make = [], cache.save, cache.make_entry

    def make_entry(*args: Any, **kwargs: Any) -> Any:
        try:
            return make(*args, **kwargs)
        except AssertionError:  # It was not given an `OutputCode`.
            return None

    def keep(key: str, entry: Any, remote: bool) -> None:
        if key != "mlc":  # Another thread is compiling a backward graph with Inductor.
            save(key, entry, remote)
        elif entry:
            entries.append(entry)

    with (
        config.patch(force_autograd_cache=True, bundled_autograd_cache=True),
        patch.object(autograd_cache, "autograd_cache_key", lambda *_: ("mlc", [])),
        patch.multiple(cache, _lookup=lambda *_: None, make_entry=make_entry, save=keep),
    ):
        yield entries

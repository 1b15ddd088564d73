"""Runs AOTAutograd, which turns a traced graph into functional graphs of ATen operators."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._dynamo import disable
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch import config
from torch._guards import TracingContext, detect_fake_mode, tracing

from mlc.errors import UnsupportedError
from mlc.importers.attention import SDPA, traced_attention
from mlc.importers.torch_hooks.dynamo import has_duals

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Any]

_STAGES = "torch._functorch._aot_autograd.graph_compile"


@contextmanager
def attention_kept_whole() -> Iterator[None]:
    """While this is active, tracing records attention as operators of our own."""
    keys = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
    try:
        with patch.dict(SDPA.py_kernels, dict.fromkeys(keys, traced_attention)):
            SDPA._dispatch_cache.clear()
            yield
    finally:
        SDPA._dispatch_cache.clear()


class Compilers(NamedTuple):
    inference: Compiler
    forward: Compiler
    backward: Compiler


class Traced(NamedTuple):
    function: Callable[..., Any]
    written: list[int] | None
    """The inputs that it may write. `None` if it also merges overlapping ones into their base."""
    counted: list[int] | None = None
    """If `function` is `unwrapped`, the inputs whose writes autograd has to count."""


def unwrapped(run: Callable[[list[Any]], Any], counted: list[int]) -> Callable[..., Any]:
    """Stands in for AOTAutograd's wrappers, which take longer than a small kernel's launch."""

    def call(*arguments: Any) -> Any:
        try:
            return run([*arguments])
        finally:  # Afterwards, so that the GPU need not wait for it.
            if counted:
                torch.autograd.graph.increment_version([arguments[i] for i in counted])

    return call


def _needs_wrappers(metadata: Any, inputs: Sequence[Any]) -> bool:
    """For a graph without gradients. Dynamo guards on all of this."""
    plain = (Tensor, torch.nn.Parameter, int, torch.SymInt)
    return bool(
        len(metadata.input_info) != len(inputs)
        or any(type(x) not in plain for x in inputs)
        or any(hasattr(x, "attrs") for x in metadata.subclass_fw_graph_out_meta)
        or metadata.num_forward != metadata.num_outputs_non_aliased
        or metadata.num_outputs_aliased
        or metadata.tokens
        or metadata.dynamic_outputs
        or metadata.grad_enabled_mutation is not None
        or torch._C._is_any_autocast_enabled()
        or (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs))
    )


def _without_listings() -> AbstractContextManager[object]:
    """AOTAutograd prints its graphs even if no log takes them, which is a tenth of its time."""
    logs = torch._logging._internal.log_state
    if logs.artifact_names or logs.log_qname_to_level or "TORCH_TRACE" in os.environ:
        return nullcontext()
    return patch.multiple(
        _STAGES,
        create=True,
        _log_inference_graph=lambda *_, **__: None,
        _log_joint_graph=lambda *_, **__: None,
        _log_fw_bw_graphs=lambda *_, **__: (None, None),
    )


def _nothing_donated() -> AbstractContextManager[object]:
    """Left unset, the list of donated buffers reads as "some", and `retain_graph` is refused."""
    from torch._functorch import aot_autograd

    stock = aot_autograd.aot_stage2_compile  # pyright: ignore[reportPrivateImportUsage]

    def compile_graphs(state: Any, *args: Any, **kwargs: Any) -> Any:
        state.fw_metadata.bw_donated_idxs = []
        return stock(state, *args, **kwargs)

    return patch.object(aot_autograd, "aot_stage2_compile", compile_graphs)


def _aot_autograd(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """Dynamo's own wrapper would import Inductor's IR and scheduler, just for a debug log."""
    from torch._functorch.aot_autograd import aot_module_simplified

    if any(isinstance(x, list | tuple | dict) for x in inputs):  # As compiled autograd gives.
        function = flatten_graph_inputs(module, inputs, partial(_aot_autograd, **options))
        # This check's dispatch mode makes a float of the tensor that eager saves for `x * 0.3`.
        return config.patch(check_custom_op_aliasing=False)(function)
    counters["aot_autograd"]["total"] += 1  # So Dynamo's DDP optimizer knows that AOTAutograd ran.
    return disable(aot_module_simplified(module, inputs, **options))


def trace_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    table: Any,
    split: Callable[..., Any],
    compilers: Compilers,
) -> Traced:
    """Hands each ATen graph to one of the compilers. `table` has the decompositions.

    Backward is compiled at once, so that it sees the same switches and can be stored with forward.
    """
    compiled: dict[Compiler, Any] = {}

    def compile_aten(compiler: Compiler, graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        compiled[compiler] = compiler(graph, examples)
        return compiled[compiler]

    backend = partial(
        _aot_autograd,
        inference_compiler=partial(compile_aten, compilers.inference),
        fw_compiler=partial(compile_aten, compilers.forward),
        bw_compiler=lambda *graph: disable(compile_aten(compilers.backward, *graph)),
        decompositions=table,
        partition_fn=split,
        keep_inference_input_mutations=True,
    )
    # By default backward would inherit the caller's autocast, and free what a retained graph needs.
    settings = {
        "backward_pass_autocast": "off",
        "donated_buffer": False,
        "force_non_lazy_backward_lowering": True,
    }
    attention = nullcontext() if has_duals(module) else attention_kept_whole()
    with attention, config.patch(settings), _nothing_donated(), _without_listings():
        function = backend(module, inputs)
    metadata, counted = _metadata(), None
    given = metadata.input_info if metadata else []
    written = [position for position, x in enumerate(given) if x.mutates_data]
    if metadata and compilers.inference in compiled and not _needs_wrappers(metadata, inputs):
        counted = metadata.mutated_graph_handled_indices_seen_by_autograd
        function = unwrapped(compiled[compilers.inference], counted)
    compiled.clear()  # AOTAutograd keeps the compilers.
    return Traced(function, None if written and len(given) != len(inputs) else written, counted)


def trace_joint(
    module: fx.GraphModule, table: Any, split: Callable[..., Any]
) -> tuple[fx.GraphModule, fx.GraphModule, list[int]]:
    """An exported graph's forward and backward graphs, and the results that take a gradient."""
    from torch._functorch.aot_autograd import make_boxed_func

    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    graphs: list[fx.GraphModule] = []

    def keep(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    def refuse(*_: Any) -> Any:
        raise UnsupportedError("backward is set, but no result depends on what requires a gradient")

    context = TracingContext(detect_fake_mode(inputs))
    # Turning floats into tensors needs a node for each size, which only Dynamo's graphs have.
    with_floats = patch(f"{_STAGES}.tensorify_python_scalars", lambda *_: None)
    with torch.enable_grad(), tracing(context), with_floats:
        trace_aten(module, inputs, table, split, Compilers(refuse, keep, keep))
    metadata: Any = context.fw_metadata
    if metadata.num_mutated_inp_runtime_indices:
        raise UnsupportedError("backward is set, and a write to an input takes part in a gradient")
    forward, backward = graphs
    return forward, backward, [n for n, x in enumerate(metadata.output_info) if x.requires_grad]


def _metadata() -> Any:
    context = TracingContext.try_get()
    return context and context.fw_metadata


def weight_positions(graph: fx.Graph, is_backward: bool) -> dict[int, str]:
    """The positions and names of the graph's inputs that are parameters or buffers.

    A backward graph counts every input of the forward graph among them.
    """
    metadata, inputs = _metadata(), graph.find_nodes(op="placeholder")
    if is_backward:
        return {i: node.name for i, node in enumerate(inputs) if node.name.startswith("primals")}
    positions = metadata.static_input_indices if metadata else ()
    return {i: inputs[i].name for i in positions if i < len(inputs)}


def gradient_positions(graph: fx.Graph) -> list[int]:
    """The positions of a backward graph's inputs that are gradients."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    tensors = ((i, node) for i, node in inputs if isinstance(node.meta.get("val"), Tensor))
    return [i for i, node in tensors if node.name.startswith("tangents")]

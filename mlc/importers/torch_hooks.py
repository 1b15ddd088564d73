"""Everything that relies on PyTorch's private tracing machinery."""

import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._functorch import config
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from mlc.dialects.collectives import STARTS
from mlc.errors import UnsupportedError
from mlc.importers.attention import SDPA, traced_attention

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Any]

_aten: Any = torch.ops.aten
_STAGES = "torch._functorch._aot_autograd.graph_compile"


@contextmanager
def attention_kept_whole() -> Iterator[None]:
    """While this is active, tracing records attention as operators of our own."""
    before = dict(SDPA.py_kernels)
    for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
        SDPA.py_kernels[key] = traced_attention
    SDPA._dispatch_cache.clear()
    try:
        yield
    finally:
        SDPA.py_kernels.clear()
        SDPA.py_kernels.update(before)
        SDPA._dispatch_cache.clear()


@contextmanager
def eager_convolution_layouts() -> Iterator[None]:
    """`torch.export` turns cuDNN and oneDNN off, which changes the strides of a convolution."""
    switches = ("_cudnn_enabled", "_mkldnn_enabled")
    select = torch._C._select_conv_backend

    def read() -> list[bool]:
        return [getattr(torch._C, f"_get{switch}")() for switch in switches]

    def write(values: list[bool]) -> None:
        for switch, value in zip(switches, values):
            getattr(torch._C, f"_set{switch}")(value)

    def select_as_eager(*args: Any, **kwargs: Any) -> Any:
        while_tracing = read()
        write(eager)
        try:
            return select(*args, **kwargs)
        finally:
            write(while_tracing)

    eager = read()
    with patch.object(torch._C, "_select_conv_backend", select_as_eager):
        yield


Comparison = tuple[Callable[[Any, Any], Any], Any, Any]
_BEHIND_MAX = "sym_max sym_min _tensor_min_max handle_torch_function __torch_function__"
"""The calls between a model's `max` or `min` and the size's own method."""


@contextmanager
def size_comparisons() -> Iterator[list[Comparison]]:
    """Those that the model's own code makes. Tracing has no guard for one that holds from 2 up."""
    found: list[Comparison] = []

    def watched(original: Callable[..., Any], compare: Any) -> Callable[..., Any]:
        def method(size: torch.SymInt, *other: Any) -> Any:
            result, caller = original(size, *other), sys._getframe(1)
            while caller.f_back and caller.f_code.co_name in _BEHIND_MAX.split():
                caller = caller.f_back
            is_exact = isinstance(result, torch.SymInt) and not result.node.expr.is_Atom
            if not (is_exact or caller.f_globals.get("__name__", "").split(".")[0] == "torch"):
                found.append((compare, size, other[0] if other else 0))
            return result

        return method

    methods = {name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    with ExitStack() as stack:
        for name, compare in (methods | {"bool": "ne", "sym_max": "ge", "sym_min": "ge"}).items():
            method = watched(getattr(torch.SymInt, f"__{name}__"), getattr(operator, compare))
            stack.enter_context(patch.object(torch.SymInt, f"__{name}__", method))
        yield found


def around_compilations(backend: Callable[..., Any], context: Callable[[], Any]) -> None:
    """From now until Dynamo is reset, it compiles each frame for `backend` inside the context."""
    stack = ExitStack()

    def start(_: object) -> None:
        caller = sys._getframe(1)
        while caller.f_back and "compiler_fn" not in caller.f_code.co_cellvars:
            caller = caller.f_back
        wrapper = getattr(caller.f_locals.get("compiler_fn"), "_torchdynamo_orig_backend", None)
        if getattr(wrapper, "compiler_fn", wrapper) is backend:
            stack.enter_context(context())

    torch._dynamo.callback_handler.register_start_callback(start)
    torch._dynamo.callback_handler.register_end_callback(lambda _: stack.close())


def real_tensors() -> AbstractContextManager[object]:
    """A backend is called while tracing is active, where every new tensor is a fake one."""
    return _disable_current_modes()


def is_inference(module: fx.GraphModule) -> bool:
    """Whether a graph from Dynamo starts without gradients, and takes no forward derivatives."""
    # By name, because the functions that Dynamo records for them differ between releases.
    duals = any("_dual" in getattr(node.target, "__name__", "") for node in module.graph.nodes)
    return not (torch.is_grad_enabled() or duals or torch.autograd.forward_ad._current_level >= 0)


def is_plain_inference(operands: Sequence[Tensor]) -> bool:
    """Whether an operator is being traced with no gradient, autocast or subclass to serve."""
    is_plain = all(type(x) is FunctionalTensor and x.layout == torch.strided for x in operands)
    return is_plain and not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())


class Joint(NamedTuple):
    """A graph that computes both results and gradients."""

    graph: fx.Graph
    forward: set[fx.Node]
    """What the results need."""
    backward: set[fx.Node]
    """The gradients, and all that depends on the results' gradients."""
    checkpointed: set[fx.Node]
    """What the user has asked to have computed again."""
    kept: set[fx.Node]
    """What must not run twice."""
    written: set[fx.Node]
    """The inputs that hold other values once the forward graph has run."""
    exposed: set[fx.Node]
    """The results, and the inputs other than weights. The caller may overwrite them."""


Choice = Callable[[Joint], list[fx.Node]]


def bytes_of(node: fx.Node) -> int:
    """At the example's sizes."""
    from torch._functorch.partitioners import _size_of

    if "mlc_bytes" not in node.meta:
        node.meta["mlc_bytes"] = 0 if node.meta.get("val") is None else _size_of(node)
    return node.meta["mlc_bytes"]


def partition(
    choose: Choice, module: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's partition into a forward and a backward graph, saving what `choose` says."""
    from torch._functorch import partitioners

    stock = partitioners.choose_saved_values_set
    reorder = partitioners.reordering_to_mimic_autograd_engine
    outputs = tree_leaves(module.graph.output_node().meta.get("desc"))
    updated = {output.mutated_input for output in outputs if hasattr(output, "mutated_input")}
    for node in module.graph.nodes:
        # PyTorch would replay these inside higher-order ops, which mlc cannot compile.
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["mlc_repeats"] = partitioners.must_recompute(node) and not _draws(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def chosen(graph: fx.Graph, info: Any, memory_budget: float = 1) -> list[fx.Node]:
        objects = handed_on(graph).keys()
        if memory_budget != 1 or not all(map(_is_ordinary, set(graph.nodes) - objects)):
            return stock(graph, info, memory_budget)
        again = {
            n for n in graph.nodes if partitioners.must_recompute(n) or n.meta.get("mlc_repeats")
        }
        kept = {n for n in graph.nodes if n.meta.get("recompute") is CheckpointPolicy.MUST_SAVE}
        forward, backward = set(info.required_fw_nodes), set(info.required_bw_nodes)
        results = tree_leaves(graph.output_node().args)[: options["num_fwd_outputs"]]
        exposed = {*info.inputs, *(x for x in results if isinstance(x, fx.Node))}
        exposed -= set(info.static_lifetime_input_nodes)
        joint = graph, forward, backward - objects, again, kept - again, written(graph), exposed
        return choose(Joint(*joint)) + [node for node in objects if node in backward]

    def written(graph: fx.Graph) -> set[fx.Node]:
        """By the graph itself, or by AOTAutograd afterwards."""
        copies = graph.find_nodes(op="call_function", target=_aten.copy_.default)
        inputs = graph.find_nodes(op="placeholder")
        later = {x for x in inputs if x.meta.get("desc") in updated}
        return later | {copy.args[0] for copy in copies}

    def reordered(backward: fx.GraphModule) -> fx.GraphModule:
        """An ordinary module would compile its Python again after each change to its graph."""
        return _LazyGraphModule.from_graphmodule(reorder(backward))

    if config.cse:
        _merge_repeats(module.graph)
    hooks = {"choose_saved_values_set": chosen, "reordering_to_mimic_autograd_engine": reordered}
    with patch.multiple(partitioners, **hooks), config.patch(cse=False):
        return partitioners.min_cut_rematerialization_partition(module, inputs, **options)


def _merge_repeats(graph: fx.Graph) -> None:
    """PyTorch's own pass for this first imports most of Inductor, which takes half a second."""

    def storages(node: fx.Node) -> set[int]:
        example = node.meta.get("val")
        values = example if isinstance(example, tuple | list) else [example]
        dense = (x for x in values if isinstance(x, Tensor) and x.layout == torch.strided)
        return {x.untyped_storage()._cdata for x in dense}

    # Equal results are still separate tensors.
    returned = {x for node in graph.output_node().all_input_nodes for x in storages(node)}
    seen: dict[object, fx.Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
        if is_higher_order or node.is_impure(impure_random=False):
            seen.clear()
        elif not (_is_unique(node) or returned & storages(node)):
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_unique(node: Any) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_fresh = node.target is _aten.empty.memory_format or node.meta.get("unbacked_bindings")
    return bool(is_fresh) or (is_random and _draws(node)) or str(node.target) in STARTS


def _draws(node: Any) -> bool:
    """Attention is tagged as random even without dropout."""
    schema = node.target._schema.arguments
    given = {x.name: x.default_value for x in schema} | dict(
        zip((x.name for x in schema), node.args)
    )
    return (given | node.kwargs).get("dropout_p") != 0


def handed_on(graph: fx.Graph) -> dict[fx.Node, int]:
    """The inputs that are objects, such as a DTensor's mesh, and that no operator takes."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    unused = ((node, n) for n, node in inputs if all(user.op == "output" for user in node.users))
    return {node: position for node, position in unused if not _is_ordinary(node)}


def _is_ordinary(node: fx.Node) -> bool:
    values = tree_leaves(node.meta.get("val"))
    kinds = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool | int | float | None
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    return not is_higher_order and all(isinstance(value, kinds) for value in values)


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
        if counted:
            torch.autograd.graph.increment_version([arguments[i] for i in counted])
        return run([*arguments])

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


def trace_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    table: Any,
    split: Callable[..., Any],
    compilers: Compilers,
) -> Traced:
    """Runs AOTAutograd, which hands each functional ATen graph to one of the compilers.

    Backward is compiled at once, so that it sees the same switches and can be stored with forward.
    """
    from torch._dynamo.backends.common import aot_autograd

    compiled: dict[Compiler, Any] = {}

    def compile_aten(compiler: Compiler, graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        if metadata := _metadata():
            # Left unset, this reads as "some are donated", and `retain_graph` is refused.
            metadata.bw_donated_idxs = []
        compiled[compiler] = compiler(graph, examples)
        return compiled[compiler]

    backend = aot_autograd(
        inference_compiler=partial(compile_aten, compilers.inference),
        fw_compiler=partial(compile_aten, compilers.forward),
        bw_compiler=partial(compile_aten, compilers.backward),
        decompositions=table,
        partition_fn=split,
        keep_inference_input_mutations=True,
    )
    # By default backward would inherit the caller's autocast, and free what a retained graph needs.
    settings = {"backward_pass_autocast": "off", "donated_buffer": False}
    settings["force_non_lazy_backward_lowering"] = True
    with attention_kept_whole(), config.patch(settings), _without_listings():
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

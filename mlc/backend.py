"""The backend that `torch.compile(backend="mlc")` finds."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import fx
from torch._subclasses import FakeTensor

from mlc.collector import collector_paused

with collector_paused():  # These imports are most of what mlc adds to a warm start.
    from mlc import compilation, plugins
    from mlc.dialects.functions import BACKWARD, MAIN
    from mlc.errors import UnsupportedError
    from mlc.importers.blocks import save_in_blocks
    from mlc.importers.decompositions import decompositions
    from mlc.importers.experts import spell_out_experts
    from mlc.importers.fx import Imported, Interface, import_graph, with_literals
    from mlc.importers.linear import keep_linears_whole
    from mlc.importers.masks import drop_constant_masks
    from mlc.importers.partition import partition
    from mlc.importers.parts import compile_parts, operators_of
    from mlc.importers.torch_hooks import aot, backward_checks, dynamo, trace_cache, view_results
    from mlc.importers.torch_hooks.partitioner import handed_on
    from mlc.options import Options, parse_options
    from mlc.runtime import caching
    from mlc.runtime.addresses import Overlaps, placements
    from mlc.runtime.arguments import Signature
    from mlc.runtime.executable import BoxedFunction, Executable, boxed
    from mlc.runtime.tensors import resolved


def compile(
    model: Callable[..., Any],
    *,
    mode: str | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="mlc", options=options)`, with the options checked at once."""
    checked = asdict(parse_options(options, mode))
    return torch.compile(
        model, backend="mlc", dynamic=dynamic, fullgraph=fullgraph, options=checked
    )


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = parse_options(options or {}, mode)
    try:
        with collector_paused():
            compiled, written, _ = _load_or_trace(settings, module, inputs)
    except UnsupportedError as error:
        if settings.strict:
            raise
        return _fall_back(settings, module, str(error))
    compiled = backward_checks.checked(compiled, module)
    if written == []:
        return compiled
    reason = "an input that it writes overlaps others differently than when it was compiled"
    fallback = cache(partial(_fall_back, settings, module, reason))
    return _guarded_by_overlaps(compiled, fallback, inputs, written)


# Collections during Dynamo's own tracing find next to nothing, and take a tenth of a first call.
dynamo.around_compilations(compile_graph, collector_paused)


def _load_or_trace(options: Options, module: fx.GraphModule, inputs: Sequence[Any]) -> aot.Traced:
    dynamo.refuse_hidden_state(inputs)
    trace = partial(_trace, options, module, inputs)
    description = None if compilation.is_watched() else trace_cache.describe(module, inputs)
    if description is None:
        return trace()
    sources = compilation.fingerprint(), plugins.fingerprint()
    key = caching.digest(description, repr(options), *sources)
    if (found := caching.find("graphs", key)) and (traced := trace_cache.load(found)):
        return traced
    return trace_cache.trace_and_save(
        trace, lambda content: caching.entry("graphs", key, lambda path: path.write_bytes(content))
    )


def _trace(options: Options, module: fx.GraphModule, inputs: Sequence[Any]) -> aot.Traced:
    training = replace(options, freeze=False)
    compilers = aot.Compilers(
        inference=partial(_compile_aten, options, MAIN),
        forward=partial(_compile_aten, training, MAIN),
        backward=partial(_compile_aten, training, BACKWARD),
    )
    spell_out_experts(module)
    keep_linears_whole(module)
    return aot.trace_aten(module, inputs, decompositions(), _partition, compilers)


def _partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    graphs = partition(joint, inputs, **options)
    save_in_blocks(*graphs)
    return graphs


def _guarded_by_overlaps(
    compiled: Callable[..., Any],
    fallback: Callable[[], Callable[..., Any]],
    inputs: Sequence[Any],
    written: list[int] | None,
) -> Callable[..., Any]:
    """Tracing builds in how written inputs share memory with others, and Dynamo has no guard."""
    sharing_of = traced = None

    def is_as_traced(arguments: Sequence[Any]) -> bool:
        nonlocal sharing_of, traced
        # Dynamo's DDP optimizer gives fake tensors, and the real ones only at the next call.
        if sharing_of is None and not any(isinstance(x, FakeTensor) for x in arguments):
            found = placements if written is None else _overlaps_of(arguments, written)
            traced, sharing_of = found(arguments), found
        return sharing_of is None or sharing_of(arguments) == traced

    def run(*arguments: Any) -> Any:
        return compiled(*arguments) if is_as_traced(arguments) else fallback()(*arguments)

    is_as_traced(inputs)
    return run


def _overlaps_of(inputs: Sequence[Any], written: list[int]) -> Callable[[Sequence[Any]], object]:
    overlaps = Overlaps(inputs, written)
    sizes = [position for position, x in enumerate(inputs) if isinstance(x, int | torch.SymInt)]
    # As text, because comparing an example's symbolic size with a number would add a guard.
    return lambda arguments: overlaps.find(arguments, [str(arguments[i]) for i in sizes])


def _fall_back(options: Options, module: fx.GraphModule, reason: str) -> Callable[..., Any]:
    if options.strict:
        raise UnsupportedError(f"a whole graph would fall back to PyTorch, because {reason}")
    logging.getLogger("mlc").warning("mlc: PyTorch runs a whole graph, because %s", reason)
    return module.forward


def _compile_aten(
    options: Options, name: str, module: fx.GraphModule, _: Sequence[Any]
) -> BoxedFunction:
    drop_constant_masks(module)
    weights = aot.weight_positions(module.graph, name == BACKWARD)
    objects = handed_on(module.graph)
    results: Any = module.graph.output_node().args[0]
    passed = {position: objects[x] for position, x in enumerate(results) if x in objects}
    views = [] if name == BACKWARD else view_results.take_over()
    try:
        interface = Interface(weights, name=name, objects=objects)
        imported = import_graph(module, interface, options.strict)
        executable = _built(options, imported)
        constants, literals = imported.constants, imported.literal_results
        load = partial(_bound, executable, name, imported.device, constants, literals, passed)
        return trace_cache.Storable(partial(load, views, aot.gradient_positions(module.graph)))
    except UnsupportedError as error:
        if not options.strict:
            view_results.count_writes_to_reshapes(module)
            function = _in_parts(options, module, weights, str(error))
            return boxed(view_results.detaching(function, views))
        if name != BACKWARD:
            raise
        return boxed(partial(_refuse, str(error)))


def _refuse(reason: str, *_: Any) -> NoReturn:
    """A backward graph that cannot be compiled is an error only if it is run."""
    raise UnsupportedError(reason)


def _in_parts(
    options: Options, module: fx.GraphModule, weights: Mapping[int, str], reason: str
) -> Callable[..., Any]:
    def compile_part(part: fx.GraphModule, inputs: list[fx.Node]) -> Callable[..., Sequence[Any]]:
        held = {n: x.name for n, x in enumerate(inputs) if x.name in weights.values()}
        imported = import_graph(part, Interface(held), strict=False)
        executable, signature = _built(options, imported), Signature(imported.module)
        executable.kernels.prepare(imported.device)

        def run(_: torch.device, *arguments: Any) -> Sequence[Any]:
            return executable.main(imported.device, *arguments)

        def compiled_part(*arguments: Any) -> Sequence[Any]:
            # What PyTorch has computed may have other strides than tracing expected.
            return signature.call(run, arguments)

        return compiled_part

    parts = compile_parts(module, compile_part)
    if parts is None:
        return _fall_back(options, module, reason)
    names = ", ".join(operators_of(parts))
    logging.getLogger("mlc").warning("mlc: PyTorch runs %s, because %s", names, reason)
    return parts.forward


def _built(options: Options, imported: Imported) -> Executable:
    compilation.configure(imported.module, options, imported.device)
    gpu = imported.device if imported.device.type == "cuda" else -1
    # The autotuner runs kernels, on the current device.
    with dynamo.real_tensors(), torch.cuda.device(gpu):
        return compilation.build(imported.module)


def _bound(
    executable: Executable,
    name: str,
    device: torch.device,
    constants: list[torch.Tensor],
    literals: dict[int, Any],
    passed: Mapping[int, int],
    views: list[int],
    gradients: list[int],
) -> BoxedFunction:
    """The function as AOTAutograd calls it. `passed` has the results that are just an input."""
    function = executable.boxed(name, device)

    def run(arguments: list[Any]) -> Sequence[Any]:
        for position in gradients:  # Autograd may hand these over negated, or without memory.
            arguments[position] = resolved(arguments[position])
        arguments += constants
        others = literals | {i: arguments[n] for i, n in passed.items()} if passed else literals
        return with_literals(function(arguments), others)

    return view_results.detaching(run if constants or literals or gradients else function, views)

"""Lowers a module to a host level that a library can run without PyTorch, or says why not."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mlc import compilation, pipeline
from mlc.dialects import core, functions, graph, host
from mlc.dialects.builder import Builder
from mlc.dialects.core import memory_of
from mlc.dialects.kernel import Access, kernels_of
from mlc.dialects.levels import level_of
from mlc.dialects.signature import size_sources
from mlc.dialects.types import DType, TensorType, type_of
from mlc.errors import UnsupportedError

MAX_RANK = 8


def lower_for_export(module: ModuleOp) -> None:
    main = core.main_function(module)
    _check_signature(main, core.Sizes(module))
    if level_of(module) == "graph":
        # Only vendor libraries have kernels for TF32, and the switches allow but do not demand it.
        pipeline.configure(module, allow_tf32=False, allow_tf32_convolutions=False)
        _give_results_own_memory(main)
    if level_of(module) in ("graph", "fused"):
        pipeline.lower_to(module, "fused")
        _tune(module)
    pipeline.lower_to(module, "host")
    for op in module.walk():
        if isinstance(op, core.ExternOp) and op.operator != "aten._assert_scalar.default":
            where = core.source_line(op.location) or "the model"
            raise UnsupportedError(f"{where}: only PyTorch can run {op.operator}")
    if not all(_own_results(main, host.AllocOp)):
        raise UnsupportedError("a result is part of another tensor; export from the graph level")


def checks_indices(module: ModuleOp) -> bool:
    return any(isinstance(op, Access) and op.checks for op in module.walk())


def _check_signature(main: core.FuncOp, sizes: core.Sizes) -> None:
    for x in (*functions.own_arguments(main), *main.returned.operands):
        kind = x.type
        if not isinstance(kind, TensorType) or kind.dtype is DType.f8 or len(kind.shape) > MAX_RANK:
            raise UnsupportedError(f"an exported model cannot take or return {kind}")
    for symbol, number, part, dim, _ in size_sources(main):
        where = f"{part} {dim} of {main.body.args[number].name_hint or f'argument {number}'}"
        if part != "size" or main.weights[number]:
            raise UnsupportedError(f"{where} is dynamic, and only the shapes of inputs may be")
        if sizes.symbols[symbol].highest is None:
            raise UnsupportedError(
                f"{where} needs an upper bound: a Dim's max, or highest in mlc.symbol"
            )
    for declared in sizes.symbols.values():
        declared.lowest = max(declared.lowest, min(declared.hint, 1))
        declared.highest = declared.hint if declared.highest is None else declared.highest


def _own_results(main: core.FuncOp, maker: type) -> list[bool]:
    """For each result, whether it is the whole of a buffer from a `maker`, and the first to be."""
    taken: set[SSAValue] = set()
    answers = []
    for result in main.returned.operands:
        buffer, offset = memory_of(result)
        part, whole = type_of(result), type_of(buffer)
        is_whole = offset == 0 and (part.span, part.numel) == (whole.span, whole.numel)
        is_own = is_whole and isinstance(buffer.owner, maker) and buffer not in taken
        if is_own:
            taken.add(buffer)
        answers.append(is_own)
    return answers


def _give_results_own_memory(main: core.FuncOp) -> None:
    """The caller supplies each output, so it cannot be a view of an input or of anything else."""
    assigns = [op for op in main.body.ops if isinstance(op, graph.AssignOp)]
    final = {op.operands[0]: op.operands[1] for op in assigns}
    build = Builder(main.returned)

    def at_end(x: SSAValue) -> SSAValue:
        """The value once the arguments have been assigned to."""
        if isinstance(view := x.owner, core.StridedOp) and memory_of(x)[0] in final:
            return build.add(view.clone({view.operands[0]: at_end(view.operands[0])})).result
        return build.materialize(final[x], type_of(x).strides) if x in final else x

    results = zip(main.returned.operands, _own_results(main, graph.MaterializeOp))
    main.returned.set_operands([x if own else build.materialize(at_end(x)) for x, own in results])


def _tune(module: ModuleOp) -> None:
    """Tunes a copy, since a kernel that the autotuner hands to the vendor has to stay."""
    if core.config_of(module).autotune:
        compilation.fuse_and_tune(tuned := module.clone())
        kernels = kernels_of(module)
        for name, kernel in kernels_of(tuned).items():
            if name in kernels:
                kernels[name].schedule = kernel.schedule

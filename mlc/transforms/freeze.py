"""Moves what depends only on weights into `@init`, if the module says that they never change."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import collectives, core, functions, fused, graph, kernel
from mlc.dialects.builder import add_argument_like, erase, users
from mlc.dialects.levels import level_of
from mlc.dialects.literals import symbols_in
from mlc.dialects.op import Op
from mlc.dialects.types import TensorType, type_of

_VIEWS = (graph.ViewOp, core.StridedOp)


@dataclass(frozen=True)
class Freeze(ModulePass):
    """Makes values that depend only on weights results of `@init`, and arguments of `@main`.

    It runs before `fuse`, which would mix such ops into other kernels, and again after it, for the
    copies that give weights a matmul's layout. Views and broadcasts stay in `@main`.
    """

    name = "freeze"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        main = functions.function_named(op, functions.MAIN)
        if main and core.config_of(op).freeze and level_of(op) != "host":
            frozen = _frozen_ops(op, main)
            if stored := _to_store(main, frozen):
                _move(op, main, frozen, stored)


def frozen_values(module: ModuleOp) -> set[SSAValue]:
    """The values of `@main` that this pass can compute once."""
    main = functions.function_named(module, functions.MAIN)
    if not (core.config_of(module).freeze and main):
        return set()
    results = (result for op in _frozen_ops(module, main) for result in op.results)
    return {*_frozen_arguments(main), *results}


def _frozen_arguments(main: core.FuncOp) -> set[SSAValue]:
    written = functions.written_in_place(main)
    weights = {x: name for x, name in zip(main.body.args, main.weights) if name is not None}
    changing = {name for x, name in weights.items() if x in written}
    return {x for x, name in weights.items() if name not in changing and _is_static(x)}


def _frozen_ops(module: ModuleOp, main: core.FuncOp) -> dict[Op, None]:
    """The ops that give the same at every call, and whose results nothing can change. In order."""
    written, kernels = functions.written_in_place(main), kernel.kernels_of(module)
    known = _frozen_arguments(main)
    frozen: dict[Op, None] = {}
    for op in core.ops_of(main.body):
        # Of a fallback, and of an op that needs no operand, it is not known that it is not random.
        is_pure = isinstance(op, (*core.GENERATED, fused.CallOp)) or (op.operands and op.results)
        if not is_pure or _is_fallback(op) or not known.issuperset(op.operands):
            continue
        if isinstance(op, fused.CallOp):
            has_symbols = bool(kernels[op.callee].size_symbols())
        else:
            has_symbols = any(name.startswith("s") for name in op.symbols_used)
        is_safe = all(_is_static(x) and x not in written and not _escapes(x) for x in op.results)
        if is_safe and not has_symbols:
            frozen[op] = None
            known.update(op.results)
    return frozen


def _is_static(value: SSAValue) -> bool:
    kind = value.type
    return isinstance(kind, TensorType) and not symbols_in(kind.shape + kind.strides)


def _is_fallback(op: object) -> bool:
    """Or a collective, because each rank decides alone when `@init` runs."""
    is_collective = collectives.is_start(op) or collectives.is_wait(op)
    return isinstance(op, core.ExternOp) and (is_collective or not op.vendor)


def _escapes(value: SSAValue) -> bool:
    """Whether the caller may get the value's memory. A fallback may return a view of it."""
    return any(
        isinstance(op, core.ReturnOp)
        or _is_fallback(op)
        or (isinstance(op, core.StridedOp) and _escapes(op.result))
        for op in users(value)
    )


def _to_store(main: core.FuncOp, frozen: dict[Op, None]) -> list[SSAValue]:
    """The last values on the way from weights to other ops that are worth keeping in memory."""
    reads: dict[SSAValue, dict[SSAValue, int]] = {}
    """For a value that is not worth it: how many elements it reads, of which values that are."""
    for op in frozen:
        if isinstance(op, (*core.GENERATED, *_VIEWS, *graph.INLINABLE)):
            count, read = _count(op.result), dict[SSAValue, int]()
            for operand in op.operands:
                for source, elements in reads.get(operand, {operand: _count(operand)}).items():
                    read[source] = min(read.get(source, 0) + elements, count, _count(source))
            if _is_free(op) or count > sum(read.values()):
                reads[op.result] = read
    wanted: set[SSAValue] = set()
    for op in reversed(list(core.ops_of(main.body))):
        if op not in frozen or (op.results[0] in reads and op.results[0] in wanted):
            wanted.update(op.operands)
    return [x for op in frozen for x in op.results if x in wanted and x not in reads]


def _count(value: SSAValue) -> int:
    count = type_of(value).numel
    assert isinstance(count, int)
    return count


def _is_free(op: Op) -> bool:
    """Whether a user would read no less if the result were stored, and computes it in passing."""
    is_cast = isinstance(op, core.MapOp) and op.function == "cast"
    widens = is_cast and op.type.dtype.size > type_of(op.operands[0]).dtype.size
    return widens or isinstance(op, _VIEWS)


def _move(
    module: ModuleOp, main: core.FuncOp, frozen: dict[Op, None], stored: list[SSAValue]
) -> None:
    own = functions.own_arguments(main)
    folded, positions = main.body.args[len(own) :], functions.init_operands(main)
    init = functions.init_function(module)
    if init is None:
        init = core.FuncOp(body=Block([core.ReturnOp()]), symbol=functions.INIT, weights=())
        module.body.block.insert_op_before(init, main)
    twins: dict[SSAValue, SSAValue] = dict(zip(folded, init.returned.operands))
    twins.update(zip((own[position] for position in positions or ()), init.body.args))

    needed = set(stored)
    for op in reversed(frozen):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
    for argument, name in zip(own, main.weights):
        if argument in needed and argument not in twins:
            twins[argument] = add_argument_like(init.body, argument)
            init.weights = (*init.weights, name)
    for op in frozen:
        if not needed.isdisjoint(op.results):
            init.body.insert_op_before(copy := op.clone(twins), init.returned)
            copy.location = op.location

    for value in stored:
        argument = main.body.insert_arg(value.type, len(main.body.args))
        argument.name_hint = "folded"
        twins[argument] = twins[value]
        value.replace_all_uses_with(argument)
    for op in reversed(frozen):
        if all(result.first_use is None for result in op.results):
            erase(op)
    for argument in folded:
        if argument.first_use is None:
            main.body.erase_arg(argument)
    results = [twins[argument] for argument in main.body.args[len(own) :]]
    init.returned.set_operands(results)
    main.weights = (*main.weights[: len(own)], *map(functions.folded_name, range(len(results))))

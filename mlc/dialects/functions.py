"""The roles that a module's functions have.

`@main` is the program. `@init`, if there is one, takes some of its weights by name, and runs once.
Its results are the last arguments of `@main`: the weights `"@init.0"`, `"@init.1"`, and so on.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue

from mlc.dialects import core, graph, kernel
from mlc.errors import InvalidIRError

INIT = "init"


def folded_name(number: int) -> str:
    return f"@{INIT}.{number}"


def init_function(module: ModuleOp) -> core.FuncOp | None:
    return next((f for f in core.functions(module) if f.symbol == INIT), None)


def repeated_functions(module: ModuleOp) -> list[core.FuncOp]:
    """Those that run at every call, whose speed matters."""
    return [function for function in core.functions(module) if function.symbol != INIT]


def runnable_functions(module: ModuleOp) -> list[core.FuncOp]:
    """Those that a host program holds."""
    init = init_function(module)
    return [*([init] if init else []), core.main_function(module)]


def own_arguments(function: core.FuncOp) -> Sequence[BlockArgument]:
    """The arguments that a caller supplies: all but the results of `@init`."""
    count = sum(not (name or "").startswith(f"@{INIT}.") for name in function.weights)
    return function.body.args[:count]


def init_operands(function: core.FuncOp) -> list[int] | None:
    """The positions of the arguments that `@init` takes, if the function takes its results."""
    count, module = len(own_arguments(function)), function.parent_op()
    if count == len(function.weights):
        return None
    assert isinstance(module, ModuleOp)
    init = init_function(module)
    taken = list(zip(function.weights, function.body.arg_types))
    given = [(folded_name(n), x.type) for n, x in enumerate(init.returned.operands if init else ())]
    if init is None or taken[count:] != given:
        raise InvalidIRError(f"the last arguments of @{function.symbol} are not @{INIT}'s results")
    positions = {weight: position for position, weight in enumerate(taken[:count]) if weight[0]}
    wanted = list(zip(init.weights, init.body.arg_types))
    if not positions.keys() >= set(wanted):
        raise InvalidIRError(f"an argument of @{INIT} is not a weight of @{function.symbol}")
    return [positions[weight] for weight in wanted]


def written_in_place(function: core.FuncOp) -> set[SSAValue]:
    module = function.parent_op()
    assert isinstance(module, ModuleOp)
    kernels, written = kernel.kernels_of(module), set[SSAValue]()
    for op in function.body.ops:
        if isinstance(op, graph.AssignOp):
            written.add(op.operands[0])
        elif isinstance(op, kernel.Invocation):
            written.update(op.operands[kernels[op.callee].inputs :])
    return written

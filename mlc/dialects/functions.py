"""The roles that a module's functions have.

`@main` is the program. `@init`, if there is one, takes some of its weights by name, and runs once.
Its results are the last arguments of `@main`: the weights `"@init.0"`, `"@init.1"`, and so on.

`@backward` computes gradients. It owns its arguments, and lets go of each when it is done with it.
Beside `@forward`, it takes weights by name, results of `@forward` as `"@forward.3"` and so on, and
a gradient for each of the first results, which are the model's own. It gives a gradient for each
argument of `@forward`. Where there is none, `size<0>` holds the place.
"""

import re
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue

from mlc.dialects import core, graph, host, kernel
from mlc.dialects.op import Op
from mlc.dialects.types import SizeType
from mlc.errors import InvalidIRError

MAIN, INIT, FORWARD, BACKWARD = "main", "init", "forward", "backward"
NO_GRADIENT = SizeType(0)


def saved_name(number: int) -> str:
    return f"@{FORWARD}.{number}"


def saved_number(weight: str) -> int | None:
    found = re.fullmatch(rf"@{FORWARD}\.([0-9]+)", weight)
    return int(found[1]) if found else None


def folded_name(number: int) -> str:
    return f"@{INIT}.{number}"


def function_named(module: ModuleOp, name: str) -> core.FuncOp | None:
    return next((f for f in core.functions(module) if f.symbol == name), None)


def init_function(module: ModuleOp) -> core.FuncOp | None:
    return function_named(module, INIT)


def entry_function(module: ModuleOp) -> core.FuncOp:
    """The one that a call of the program runs."""
    for name in (MAIN, FORWARD, BACKWARD):
        if function := function_named(module, name):
            return function
    raise InvalidIRError(f"the module has no function called @{MAIN}")


def repeated_functions(module: ModuleOp) -> list[core.FuncOp]:
    """Those that run at every call, whose speed matters."""
    return [function for function in core.functions(module) if function.symbol != INIT]


def repeated_ops(module: ModuleOp) -> list[Op]:
    return [op for function in repeated_functions(module) for op in core.ops_of(function.body)]


def runnable_functions(module: ModuleOp) -> list[core.FuncOp]:
    """Those that a host program holds."""
    entry = entry_function(module)
    return [f for f in core.functions(module) if f is entry or f.symbol in (INIT, BACKWARD)]


def is_held(weight: str | None) -> bool:
    """Whether an argument of `@backward` with this name outlives the call in any case."""
    return weight is not None and saved_number(weight) is None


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


def runs_of(function: core.FuncOp) -> list[list[Op]]:
    """A host function without its return, in parts: each an extern, or launches that go together.

    A part allocates first and frees last. So that `@backward` and `@init` free as they go, there a
    `host.alloc` after a launch starts a new part, unless a temporary is live.
    """
    ops = list(core.ops_of(function.body))[:-1]
    last_use = {x: op for op in ops for x in op.operands if isinstance(x.owner, host.TemporaryOp)}
    runs: list[list[Op]] = []
    live: set[SSAValue] = set()
    may_split = False
    for op in ops:
        splits = may_split and isinstance(op, host.AllocOp) and not live
        follows_extern = bool(runs) and isinstance(runs[-1][-1], core.ExternOp)
        if not runs or splits or follows_extern or isinstance(op, core.ExternOp):
            runs.append([])
            may_split = False
        runs[-1].append(op)
        if isinstance(op, host.LaunchOp):
            may_split = function.symbol in (BACKWARD, INIT)
            live = {x for x in (*live, *op.operands) if last_use.get(x, op) is not op}
    return runs

"""Turns a fused kernel into vendor calls for its main loop, and a pointwise kernel for the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, SSAValue

from mlc.dialects import core, expr, fused, graph, indexing, kernel
from mlc.dialects.builder import Builder, erase, replace, users
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.patches import Patches
from mlc.dialects.types import DType, tensor, type_of
from mlc.transforms.vendor_calls import vendor_attention, vendor_call, vendor_convolution


class _Result(NamedTuple):
    """What a vendor call gives, and the value of the kernel's body that this is."""

    tensor: SSAValue
    strides: Shape
    """Along the kernel's domain."""
    element: SSAValue


def vendor_can_run(definition: fused.KernelOp) -> bool:
    if not isinstance(definition.anchor, kernel.Matmul | kernel.Attention):
        return False
    scratch = Block(arg_types=definition.body.arg_types)
    calls = _VendorCalls(definition, scratch.args, Builder(scratch))
    return not definition.reduces_runs and calls.results() is not None


def hand_to_vendor(module: ModuleOp, definition: fused.KernelOp) -> fused.KernelOp | None:
    """Replaces the kernel and each of its calls. Gives the new kernel, if one is needed."""
    rest: _Rest | None = None
    is_needed = False
    for call in [op for function in core.functions(module) for op in function.body.ops]:
        if not (isinstance(call, fused.CallOp) and call.callee == definition.symbol):
            continue
        build = Builder(call)
        results = _VendorCalls(definition, call.operands, build).results()
        assert results is not None
        rest = rest or _Rest(definition, results, core.Sizes(module))
        tensors, updated = [r.tensor for r in results], call.operands[definition.inputs :]
        if rest.only_copies and not updated:
            views = [core.StridedOp([x], kind) for x, kind in zip(tensors, call.result_types)]
            replace(call, *(build.add(view).result for view in views))
            continue
        operands = [*tensors, *(call.operands[number] for number in rest.inputs), *updated]
        new = fused.CallOp(operands, call.result_types, callee=rest.kernel.symbol)
        replace(call, *build.add(new).results)
        is_needed = True
    added = Builder(definition).add(rest.kernel) if rest and is_needed else None
    erase(definition)
    return added


class _VendorCalls:
    """Builds the calls that do a kernel's main loop on `buffers`."""

    def __init__(
        self, definition: fused.KernelOp, buffers: Sequence[SSAValue], build: Builder
    ) -> None:
        assert definition.anchor is not None
        self.anchor, self.extents, self.build = definition.anchor, definition.extents, build
        self.buffers = dict[SSAValue, SSAValue](zip(definition.body.args, buffers))
        self.dtype = type_of(self.anchor.operands[0]).dtype

    def results(self) -> list[_Result] | None:
        if isinstance(self.anchor, kernel.Attention):
            found = [self.attention(self.anchor)]
        else:
            pairs = zip(self.anchor.operands[1:], self.anchor.results)
            found = [self.product(right, sums) for right, sums in pairs]
        return None if None in found else [result for result in found if result]

    def rounded(self, value: SSAValue) -> SSAValue | None:
        """The vendor rounds to the operands' type, so the kernel must do so before all else."""
        if type_of(value).dtype is self.dtype:
            return value
        cast = _only_user(value, "cast")
        return cast.result if cast and cast.type.dtype is self.dtype else None

    def product(self, right: SSAValue, sums: SSAValue) -> _Result | None:
        assert isinstance(self.anchor, kernel.Matmul)
        left, patches = self.anchor.operands[0], self.anchor.convolution
        result = tensor(self.dtype, tuple(self.extents.values()))
        add = _only_user(sums, "add") if len(self.extents) == 2 and not patches else None
        loads = [x.owner for x in add.operands if x.type == tensor(self.dtype)] if add else []
        bias = next(filter(None, (self.loaded(load, self.extents) for load in loads)), None)
        element = self.rounded(add.result if add and bias else sums)
        if element is None or self.dtype is DType.f8 or self.anchor.rounds:
            return None
        if patches:
            call = self.convolution(left, right, patches)
        else:
            name, first = ("addmm", [bias]) if bias else ("matmul", [])
            call = vendor_call(self.build, name, result, *first, *map(self.window, (left, right)))
        return _Result(call, result.strides, element)

    def convolution(self, image: SSAValue, taps: SSAValue, patches: Patches) -> SSAValue:
        shape, (n, h, w, c) = type_of(image).shape, type_of(image).strides
        (_, channels, outputs), (tap, channel, output) = type_of(taps).shape, type_of(taps).strides
        batch, *positions = patches.pixels(shape)
        filters = (outputs, channels, *patches.filter)
        op = graph.ConvolutionOp(
            [
                self.window(image, (batch, channels, *shape[1:3]), (n, c, h, w)),
                self.window(taps, filters, (output, channel, patches.filter[1] * tap, tap)),
            ],
            tensor(self.dtype, (batch, outputs, *positions)),
            stride=patches.stride,
            padding=patches.padding,
            dilation=patches.dilation,
        )
        call = vendor_convolution(op, self.build)
        op.drop_all_references()
        return call

    def attention(self, anchor: kernel.Attention) -> _Result | None:
        scores = dict(list(self.extents.items())[:-1], k=type_of(anchor.operands[1]).shape[-2])
        loads = [op for op in anchor.body.ops if isinstance(op, fused.LoadOp)]
        masks = [mask for load in loads if (mask := self.loaded(load, scores))]
        element = self.rounded(anchor.result)
        if element is None or len(masks) < len(loads) or len(anchor.results) > 1:
            return None
        if any(type_of(mask).dtype not in (DType.i1, self.dtype) for mask in masks):
            return None
        elements = [anchor.body.args[0], *(load.result for load in loads)]
        region = Block(arg_types=[x.type for x in elements])
        values = dict[SSAValue, SSAValue](zip(elements, region.args))
        region.add_ops([op.clone(values) for op in anchor.body.ops if op not in loads])
        op = graph.AttentionOp(
            [*map(self.window, anchor.operands), *masks],
            tensor(self.dtype, tuple(self.extents.values())),
            region,
            **anchor.literals,
        )
        call = vendor_attention(op, self.build)
        op.drop_all_references()
        return _Result(call, type_of(call).strides, element) if call else None

    def window(self, operand: SSAValue, *layout: Shape) -> SSAValue:
        """An operand of the main loop, if need be with another shape and strides."""
        op = operand.owner
        assert isinstance(op, core.StridedOp)
        wanted = tensor(self.dtype, *layout) if layout else op.type
        view = core.StridedOp([self.buffers[op.operands[0]]], wanted, offset=op.offset)
        return self.build.add(view).result

    def loaded(self, load: object, extents: dict[str, Size]) -> SSAValue | None:
        """All that a load reads over `extents`, if strides can express it."""
        if not isinstance(load, fused.LoadOp) or load.guards or load.checks:
            return None
        shape = tuple(extents.values())
        address = expr.substitute(load.offset, dict(zip(extents, indexing.identity(shape))))
        if (strided := indexing.as_strides(address, shape)) is None:
            return None
        strides, offset = strided
        # cuBLAS adds a bias in its own epilogue only if it has one dimension.
        if strides[:-1] == (0,):
            shape, strides = shape[1:], strides[1:]
        wanted = tensor(load.type.dtype, shape, strides)
        view = core.StridedOp([self.buffers[load.buffer]], wanted, offset=offset)
        return self.build.add(view).result


def _only_user(value: SSAValue, function: str) -> core.MapOp | None:
    match users(value):
        case [core.MapOp() as op] if op.function == function:
            return op
    return None


class _Rest:
    """What a kernel does after the vendor's part, as a kernel that takes the results first."""

    def __init__(
        self, definition: fused.KernelOp, results: list[_Result], sizes: core.Sizes
    ) -> None:
        shape, strides = tuple(definition.extents.values()), results[0].strides
        size = expr.product(shape)
        order = tuple(sorted(range(len(shape)), key=lambda dim: -sizes.hint(strides[dim])))
        point = indexing.unflatten(expr.index("n", size), shape, order)
        position, address = dict(zip(definition.extents, point)), indexing.offset(point, strides)

        given = {result.element for result in results}
        needed = kernel.needed_ops(kernel.epilogue_of(definition), given=given)
        used = {x for op in needed for x in op.operands if isinstance(x, BlockArgument)}
        self.inputs = [x.index for x in definition.body.args[: definition.inputs] if x in used]
        """Which of the old kernel's inputs it takes."""
        kept = [*(definition.body.args[number] for number in self.inputs), *definition.outputs]
        flat = tensor(type_of(results[0].tensor).dtype, (size,))
        body = Block(arg_types=[*[flat] * len(results), *(x.type for x in kept)])
        build = Builder(body)
        values = dict[SSAValue, SSAValue](zip(kept, body.args[len(results) :]))
        for result, buffer in zip(results, body.args):
            load = fused.LoadOp([buffer], tensor(flat.dtype), address=[address])
            values[result.element] = build.add(load).result
        for op in needed:
            operands = [values[x] for x in op.operands]
            copy = type(op)(operands, op.result_types, **op.literals_at(position))
            build.location = op.location
            values.update(zip(op.results, build.add(copy).results))
        self.kernel = fused.KernelOp(
            body=body,
            symbol=f"after_{definition.symbol}",
            inputs=len(results) + len(self.inputs),
            domain=kernel.domain_of(1, size),
        )
        self.only_copies = len(needed) == len(results) == len(definition.outputs) and all(
            isinstance(op, fused.StoreOp)
            and tuple(op.operands) == (output, result.element)
            and (expr.substitute(op.offset, position), output.type, op.guards)
            == (address, flat, ())
            for op, result, output in zip(needed, results, definition.outputs)
        )

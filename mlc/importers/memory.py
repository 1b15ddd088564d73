"""Which tensors of a graph being imported are in memory, and the externs that need them there.

Most tensors are only values, whose layout the passes choose. Arguments, results and all that
PyTorch's own kernels see must have eager's strides, and share memory as they do in eager.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves
from xdsl.ir import Block, SSAValue

from mlc.dialects import collectives, core
from mlc.dialects.builder import Builder
from mlc.dialects.expr import Expr
from mlc.dialects.types import TensorType, tensor, type_of
from mlc.errors import UnsupportedError
from mlc.importers.nodes import aten, bases, examples_of, last_base, tensors_of, viewed
from mlc.importers.symbols import Symbols


class Memory:
    def __init__(
        self,
        block: Block,
        build: Builder,
        values: Mapping[fx.Node, Any],
        symbols: Symbols,
        device: torch.device,
        strict: bool,
    ) -> None:
        """The importer goes on adding to `values`, and to `block` through `build`."""
        self.block, self.build, self.values = block, build, values
        self.symbols, self.device, self.strict = symbols, device, strict
        self.stored: dict[fx.Node, Any] = {}
        """The nodes that are in memory as eager has them."""
        self.assigned: dict[fx.Node, SSAValue] = {}
        """The new value of each input that the graph writes. It is stored last of all."""
        self.aliased: set[fx.Node] = set()
        """The nodes that a fallback has returned a view of."""
        self.uploaded: dict[fx.Node, SSAValue] = {}
        """For a CPU tensor in a graph for the GPU, its twin on the GPU."""

    def at_start(self) -> Builder:
        return Builder(self.block.first_op or self.block)

    def in_memory(self, node: fx.Node, at_end: bool = False) -> SSAValue:
        """The node as a tensor with eager's strides, sharing memory with what it is a view of."""
        base = next(base for base in bases(node) if base in self.stored or not viewed(base))
        if base in self.assigned and not at_end:
            return self.build.materialize(self.values[node])
        if base not in self.stored:
            kind = self.symbols.type(base.meta["val"])
            if self.is_on_host(base):  # A kernel has computed it, so PyTorch does so again.
                self.uploaded[base] = self.values[base]
                (self.stored[base],) = self.extern(base, [kind], vendor=True)
            else:
                self.stored[base] = self.build.materialize(self.values[base], kind.strides)
        if base is node:
            return self.stored[base]
        example, base_example = node.meta["val"], base.meta["val"]
        start, base_start = (self.symbols.size(t.storage_offset()) for t in (example, base_example))
        alias = core.StridedOp(
            [self.stored[base]], self.symbols.type(example), offset=start - base_start
        )
        return self.build.add(alias).result

    def on_device(self, node: fx.Node) -> Any:
        if not self.is_on_host(node) or node not in self.stored:  # The latter is computed here.
            return self.values[node]
        if node not in self.uploaded:
            self.uploaded[node] = self.upload(self.stored[node])
        return self.uploaded[node]

    def is_on_host(self, node: fx.Node) -> bool:
        example = node.meta.get("val")
        return isinstance(example, Tensor) and example.device != self.device

    def upload(self, value: SSAValue) -> SSAValue:
        kind = type_of(value)
        # An argument goes up first, so that the transfer does not split a run of launches.
        build = self.at_start() if value.owner is self.block else self.build
        here = {"device": None}
        if kind.shape:
            return build.vendor(aten._to_copy.default, [kind], value, device=here)[0]
        # A copy would wait for the GPU, whereas a fill passes the number to a kernel.
        dtype = {"torch": kind.dtype.torch_name}
        (empty,) = build.vendor(aten.empty.memory_format, [kind], [], dtype=dtype, device=here)
        return build.vendor(aten.fill.Tensor, [kind], empty, value)[0]

    def collective(self, node: fx.Node, types: list[TensorType]) -> list[SSAValue]:
        """Waits at once, wherever the graph does. `overlap-collectives` moves the two apart."""
        name, sources = str(node.target), node.all_input_nodes
        if any(map(self.is_on_host, sources)):
            raise UnsupportedError(f"{name} exchanges CPU tensors in a graph for the GPU")
        if name in (collectives.WAIT, f"{collectives.NAMESPACE}.wait_tensors.default"):
            return [self._waited_for(source) for source in tree_leaves(node.args)]
        if name not in collectives.STARTS:
            raise UnsupportedError(f"{name} is not a collective that mlc knows")
        # Results are dense whatever tracing says, and a copy to other strides would not wait.
        dense_types = [tensor(t.dtype, t.shape) for t in types]
        started = self.extern(node, dense_types, vendor=True, place=self.dense)
        return [self.build.add(collectives.wait_for(x, x.op.operands)).result for x in started]

    def _waited_for(self, node: fx.Node) -> SSAValue:
        if (base := last_base(node)) in self.stored:  # Others may have started a collective on it.
            build = self.at_start() if base.op == "placeholder" else self.build
            build.add(collectives.wait_for(self.stored[base]))
        return self.values[node]

    def dense(self, node: fx.Node) -> SSAValue:
        kind = self.symbols.type(node.meta["val"])
        is_dense = kind == tensor(kind.dtype, kind.shape)
        return self.in_memory(node) if is_dense else self.build.materialize(self.values[node])

    def extern(
        self,
        node: fx.Node,
        types: list[TensorType],
        *,
        vendor: bool,
        place: Callable[[fx.Node], SSAValue] | None = None,
    ) -> list[Any]:
        """Has PyTorch run the node. `place` puts an operand in memory, by default as eager does."""
        if self.strict and not vendor:
            raise UnsupportedError(f"{node.target} would fall back to PyTorch, and strict is set")
        if any(not isinstance(x, Tensor | None) for x in examples_of(node)):
            raise UnsupportedError(f"{node.target} returns a Python value")
        operands: list[SSAValue] = []

        def literal(value: Any) -> Any:
            if isinstance(value, fx.Node) and tensors_of(value):
                operands.append((place or self.in_memory)(value))
                return {"operand": len(operands) - 1}
            if isinstance(value, fx.Node):
                value = self.values[value]
            match value:
                case list() | tuple():
                    return [literal(item) for item in value]
                case torch.dtype() | torch.layout() | torch.memory_format():
                    return {"torch": str(value).removeprefix("torch.")}
                case torch.device():
                    return {"device": None if value.type == self.device.type else str(value)}
                case None | int() | float() | str() | Expr():
                    return value
            raise UnsupportedError(f"{node.target} takes a {type(value).__name__}")

        args, kwargs = literal(node.args), {key: literal(v) for key, v in node.kwargs.items()}
        op = core.ExternOp(
            operands,
            types,
            operator=str(node.target),
            args=args,
            kwargs=kwargs or None,
            vendor=vendor,
        )
        return list(self.build.add(op).results)

"""Makes a compiled backward pass raise where AOTAutograd would give wrong gradients or crash."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx
from torch._C._functorch import is_legacy_batchedtensor
from torch._subclasses.fake_tensor import get_plain_tensors
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from mlc.errors import NO_SECOND_DERIVATIVES, UnsupportedError
from mlc.torch_internals import is_graph_retained, storages

Function = Callable[..., Sequence[Any]]


def checked(compiled: Function, module: fx.GraphModule) -> Function:
    """`module` is the graph from Dynamo that `compiled` runs."""
    examples = [node.meta.get("example_value") for node in module.graph.nodes]
    has_subclasses = any(map(is_traceable_wrapper_subclass, examples))

    guarded: set[type] = set()

    def run(*arguments: Any) -> Sequence[Any]:
        if guarded and not has_subclasses:
            return compiled(*arguments)
        first = torch.autograd._get_sequence_nr()  # pyright: ignore[reportPrivateImportUsage]
        results = compiled(*arguments)
        if node := next(_functions_since(first, map(_node_of, chain(results, arguments))), None):
            # A hook on the node would be simpler, but some break compiled autograd.
            if (function := node._forward_cls) not in guarded:
                function.backward = staticmethod(partial(_checked_backward, function.backward))
                guarded.add(function)
            if has_subclasses:
                node.mlc_versions = _versions_of_saved(node, [*results, *arguments])
        return results

    return run if any(map(_node_of, examples)) else compiled


def _node_of(value: object) -> Any:
    try:
        return getattr(value, "grad_fn", None)
    except RuntimeError:  # A view that was made without gradients, and has since been written.
        return None


def _checked_backward(backward: Callable[..., Any], node: Any, *gradients: Any) -> Any:
    # AOTAutograd's own error is in a node that a second `autograd.grad` may never reach.
    if torch.is_grad_enabled():
        raise UnsupportedError(NO_SECOND_DERIVATIVES)
    for tensor, version in getattr(node, "mlc_versions", ()):
        if tensor._version != version:
            raise RuntimeError(
                f"a {type(tensor).__name__} of shape {list(tensor.shape)} that backward needs "
                "has been modified by an inplace operation"
            )
    if not is_graph_retained():
        node.mlc_versions = ()
    return backward(node, *map(_dense, gradients))


def _dense(gradient: Any) -> Any:
    if isinstance(gradient, list):  # Newer releases hand over all in one, for backward to empty.
        gradient[:] = map(_dense, gradient)
    if not isinstance(gradient, Tensor):
        return gradient
    if is_legacy_batchedtensor(gradient):
        raise UnsupportedError(
            "a compiled backward pass takes one gradient at a time; "
            "leave out is_grads_batched or vectorize, or call torch.func inside the model"
        )
    return gradient.to_dense() if gradient.is_sparse else gradient


def _functions_since(first: int, nodes: Iterable[Any]) -> Iterator[Any]:
    """A view, or a write to an input, stands between a tensor and the compiled function's node."""
    for node in nodes:
        if node is not None and node._sequence_nr() >= first:
            if isinstance(node, BackwardCFunction):
                yield node
            yield from _functions_since(first, (before for before, _ in node.next_functions))


def _versions_of_saved(node: Any, values: list[Any]) -> list[tuple[Tensor, int]]:
    """The plain tensors inside a DTensor are saved, but autograd counts writes on the outer one."""
    # Eager too checks nothing that a hook has packed.
    saved = _storages(x.data for x in node._raw_saved_tensors if x.unpack_hook is None)
    tensors = (x for x in values if isinstance(x, Tensor) and not x.is_inference())
    needed = (x for x in tensors if saved & _storages([x]))
    # Detached, because the node must not hold its own results.
    return [(x.detach() if _node_of(x) else x, x._version) for x in needed]


def _storages(tensors: Iterable[Any]) -> set[int]:
    return storages(inner for x in tensors for inner in get_plain_tensors(x, out=[]))

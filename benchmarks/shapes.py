"""Single operators beside cuBLAS, Inductor and cuDNN, on a GPU.

    python -m benchmarks.shapes matmul gelu attention
    python -m benchmarks.shapes operators    # those of operators.py, also beside a plain copy

Each side is captured in a CUDA graph, so host time is left out, and takes turns with the other.
"""

import argparse
import random
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import mlc
from benchmarks.accuracy import relative_error
from benchmarks.operators import OPERATORS, SCALES, half
from benchmarks.turns import Alone, Failure, in_turns

WIDTHS = (384, 512, 768, 1024, 1152, 1280, 1536, 2048, 2560, 3072, 4096, 5120)
VOCABULARIES = (30522, 32000, 50257)
_COLD_BYTES = 100 << 20

Case = tuple[str, Callable[..., Any], Callable[..., Any] | None, Callable[[], list[Tensor]]]
"""A name, the function, the peer's version unless that is Inductor's, and its arguments."""


def matmul_shapes(count: int, seed: int) -> Iterator[tuple[int, int, int]]:
    """Tokens, outputs and inputs of a transformer's projections, feed-forward layers and head."""
    chance = random.Random(seed)
    for _ in range(count):
        width = chance.choice(WIDTHS)
        tokens = chance.choice((1, 2, 4, 8, 16, 32)) * chance.choice((77, 128, 197, 256, 512))
        forms = [(width, width), (3 * width, width), (4 * width, width), (width, 4 * width)] * 2
        yield tokens, *chance.choice([*forms, (chance.choice(VOCABULARIES), width)])


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))


def cudnn_attention(*args: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return attention(*args)


def halves(*shapes: tuple[int, ...]) -> Callable[[], list[Tensor]]:
    return lambda: [half(shape) for shape in shapes]


def cases(kind: str, count: int, seed: int) -> Iterator[Case]:
    if kind == "operators":
        for (name, (function, make)), size in product(OPERATORS.items(), SCALES):
            yield f"{name}, {size}", function, None, partial(make, SCALES[size])
    elif kind == "attention":
        for width, (batch, length) in product((64, 72, 128), ((64, 729), (8, 2048), (2, 8192))):
            name = f"head size {width}, batch {batch}, length {length}"
            yield name, attention, cudnn_attention, halves(*[(batch, length, 16, width)] * 3)
    elif kind == "matmul":
        for m, n, k in matmul_shapes(count, seed):
            yield f"{m} x {n} x {k}", lambda x, w: F.linear(x, w), F.linear, halves((m, k), (n, k))
    else:
        for m, n, k in matmul_shapes(count, seed):
            make = halves((m, k), (n, k), (n,))
            yield f"{m} x {n} x {k}", linear_gelu, None, make


def captured(function: Callable[..., Any], inputs: list[list[Tensor]]) -> torch.cuda.CUDAGraph:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for args in inputs:
            function(*args)
    return graph


def microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(3):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / 3


def compare(kind: str, number: int, args: argparse.Namespace, alone: Alone) -> list[float]:
    """The microseconds of mlc, of the peer, and of a copy that moves as many bytes."""
    name, function, peer, make = next(islice(cases(kind, args.count, args.seed), number, None))
    torch.compiler.reset()
    peer = peer or torch.compile(function, dynamic=False)
    with torch.device("cuda"):
        first = make()
        # Inputs rotate, because in a model they do not wait in the cache.
        copies = min(max(_COLD_BYTES // sum(x.nbytes for x in first), 2), 24)
        inputs = [first, *(make() for _ in range(copies - 1))]
    ours = mlc.lower(function, first, target=args.target, strict=True).build()
    results, expected = tree_leaves(ours(*first)), tree_leaves(peer(*first))
    difference = relative_error(results[0], expected[0])
    assert difference < 2e-3, f"{name}: the results differ by {difference:.1e}"
    graphs = [captured(ours, inputs), captured(peer, inputs)]
    if kind == "operators":
        moved = sum(x.nbytes for x in (*first, *results))
        copied = [[half(moved // 4, device="cuda")] for _ in inputs]
        graphs.append(captured(torch.clone, copied))
    with alone():
        rounds = [[microseconds(graph) / copies for graph in graphs] for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds)]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kinds", nargs="+", choices=("matmul", "gelu", "attention", "operators"))
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--only", default="", help="the cases whose names match this pattern")
    parser.add_argument("--at-once", type=int, default=12, help="processes at a time")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    has_failed = False
    for kind in args.kinds:
        listed = enumerate(cases(kind, args.count, args.seed))
        names = {number: name for number, (name, *_) in listed if re.search(args.only, name)}
        jobs, ratios = [partial(compare, kind, number, args) for number in names], []
        for name, times in zip(names.values(), in_turns(jobs, args.at_once, jobs_each=len(jobs))):
            if isinstance(times, Failure):
                print(f"{kind:9} {name:40} {times}", flush=True)
                has_failed = True
                continue
            mine, theirs, *copy = times
            ratios.append(theirs / mine)
            figures = [f"{mine:9.1f} us", f"peer {theirs:9.1f} us", f"{ratios[-1]:.2f}x"]
            figures += [f"copy {x:.1f} us" for x in copy]
            print(f"{kind:9} {name:40} {', '.join(figures)}", flush=True)
        print(f"{kind}: geometric mean of {len(ratios)}, {statistics.geometric_mean(ratios):.3f}x")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

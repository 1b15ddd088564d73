"""Single matmuls and attentions beside cuBLAS, Inductor and cuDNN, on a GPU.

    python -m benchmarks.shapes matmul gelu attention

Each side is captured in a CUDA graph, so host time is left out, and takes turns with the other.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import mlc
from benchmarks.accuracy import relative_error

WIDTHS = (384, 512, 768, 1024, 1152, 1280, 1536, 2048, 2560, 3072, 4096, 5120)
VOCABULARIES = (30522, 32000, 50257)
_COLD_BYTES = 100 << 20

Case = tuple[str, Callable[..., Tensor], Callable[..., Tensor], Sequence[tuple[int, ...]]]
"""A name, the function, the peer's version of it, and the shapes of its arguments."""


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


def cases(kind: str, count: int, seed: int) -> Iterator[Case]:
    if kind == "attention":
        for width in (64, 72, 128):
            for batch, length in ((64, 729), (8, 2048), (2, 8192)):
                name = f"head size {width}, batch {batch}, length {length}"
                yield name, attention, cudnn_attention, [(batch, length, 16, width)] * 3
        return
    for m, n, k in matmul_shapes(count, seed):
        if kind == "matmul":
            yield f"{m} x {n} x {k}", lambda x, w: F.linear(x, w), F.linear, [(m, k), (n, k)]
        else:
            torch.compiler.reset()
            peer = torch.compile(linear_gelu, dynamic=False)
            yield f"{m} x {n} x {k}", linear_gelu, peer, [(m, k), (n, k), (n,)]


def microseconds(
    functions: Sequence[Callable[..., Any]], inputs: list[list[Tensor]]
) -> list[float]:
    graphs = [torch.cuda.CUDAGraph() for _ in functions]
    for function, graph in zip(functions, graphs):
        with torch.cuda.graph(graph):
            for args in inputs:
                function(*args)

    def time(graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(3):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / 3 / len(inputs)

    return [statistics.median(times) for times in zip(*([*map(time, graphs)] for _ in range(7)))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kinds", nargs="+", choices=("matmul", "gelu", "attention"))
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cuda")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for kind in args.kinds:
        ratios = []
        for name, function, peer, shapes in cases(kind, args.count, args.seed):
            # Inputs rotate, because in a model they do not wait in the cache.
            copies = _COLD_BYTES // sum(2 * torch.Size(shape).numel() for shape in shapes)
            inputs = [
                [torch.randn(shape, device="cuda", dtype=torch.float16) for shape in shapes]
                for _ in range(min(max(copies, 2), 24))
            ]
            ours = mlc.lower(function, inputs[0], target=args.target, strict=True).build()
            difference = relative_error(ours(*inputs[0]), peer(*inputs[0]))
            assert difference < 2e-3, f"{name}: the results differ by {difference:.1e}"
            mine, theirs = microseconds([ours, peer], inputs)
            ratios.append(theirs / mine)
            print(f"{kind:9} {name:40} {mine:9.1f} us, peer {theirs:9.1f} us, {ratios[-1]:.2f}x")
        print(f"{kind}: geometric mean {statistics.geometric_mean(ratios):.3f}x")


if __name__ == "__main__":
    main()

"""Tokens per second of transformers' `generate` with a static cache, beside Inductor, on a GPU.

    python -m benchmarks.generate --batches 1 8

The model has Llama-3.2-1B's shape and random weights. As transformers does by default, only the
decoding step is compiled. Each variant compiles in its own process; they are timed one at a time.
"""

import argparse
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

from benchmarks.turns import Alone, Failure, in_turns


def generator(backend: str, batch: int, args: Any) -> Callable[[], torch.Tensor]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=args.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device(args.device):
        model: Any = LlamaForCausalLM(config).bfloat16().eval()
        prompt = torch.randint(config.vocab_size, (batch, args.prompt))
    compiling = CompileConfig(backend=backend, mode="reduce-overhead", fullgraph=True)
    compiling._compile_all_devices = True
    settings = {"max_new_tokens": args.tokens, "do_sample": False, "eos_token_id": None}
    return lambda: model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        cache_implementation="static",
        compile_config=compiling,
        **settings,
    ).cpu()


def tokens_per_second(backend: str, batch: int, args: Any, alone: Alone) -> float:
    generate = generator(backend, batch, args)
    generate()
    generate()
    with alone():
        seconds = timeit.repeat(generate, "gc.enable()", repeat=3, number=1)
    return batch * args.tokens / statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt", type=int, default=128, help="tokens (default: 128)")
    parser.add_argument("--tokens", type=int, default=256, help="to generate (default: 256)")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    pairs = product(args.batches, ("inductor", "mlc"))
    jobs = [partial(tokens_per_second, backend, batch, args) for batch, backend in pairs]
    results = in_turns(jobs, len(jobs))
    for batch, peer, ours in zip(args.batches, results, results):
        if isinstance(peer, Failure) or isinstance(ours, Failure):
            sys.exit(f"Inductor: {peer}\nmlc: {ours}")
        print(f"batch {batch}: mlc {ours:.0f}, Inductor {peer:.0f} tokens/s, {ours / peer:.2f}x")


if __name__ == "__main__":
    main()

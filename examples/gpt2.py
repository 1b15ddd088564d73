"""Generates with a pretrained GPT-2 and fine-tunes it, compiled and in eager, and compares."""

import argparse
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import mlc
from mlc.runtime import timing
from mlc.targets import target_names

PROMPT = "The compiler turns a model into"
TEXT = (
    "A tensor compiler reads a model and writes kernels. It joins neighbouring operators, so that "
    "their results stay in registers. It then cuts each kernel into tiles, and gives each tile to "
    "a block of threads. A good schedule keeps the tensor cores busy while the next tile loads. "
    "The compiler plans memory too: buffers that are never needed together share one place. "
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=target_names(), default="cuda")
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--steps", type=int, default=50, help="of fine-tuning")
    parser.add_argument("--length", type=int, default=32, help="of each of a step's two samples")
    return parser.parse_args()


def generated(model: Any, prompt: Tensor, count: int) -> list[int]:
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return tokens[0].tolist()


def losses(model: Any, batches: Tensor, compile: Callable[[Any], Any]) -> list[float]:
    """Without dropout, whose bits would not be eager's."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, foreach=True)
    run, step, curve = compile(model), compile(optimizer.step), []
    for batch in batches:
        optimizer.zero_grad()
        loss = run(batch, labels=batch, use_cache=False).loss
        loss.backward()
        step()
        curve.append(loss.item())
    return curve


def main() -> None:
    arguments, device = parse_arguments(), timing.default_device()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    eager = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    eager.to(device).eval().loss_type = "ForCausalLM"  # Unset, it logs, which breaks the graph.
    eager.generation_config.pad_token_id = eager.config.eos_token_id
    model = copy.deepcopy(eager)

    def compile(function: Any) -> Any:
        return mlc.compile(function, target=arguments.target, strict=True)

    prompt = torch.tensor([tokenizer.encode(PROMPT)], device=device)
    model.forward = compile(model.forward)
    ours, theirs = (generated(m, prompt, arguments.tokens) for m in (model, eager))
    del model.forward
    print(f"On {timing.device_name(device)}: {tokenizer.decode(ours)!r}", flush=True)
    if ours != theirs:
        sys.exit(f"Eager generates other tokens: {tokenizer.decode(theirs)!r}")
    print("Eager generates the same tokens.", flush=True)

    text = torch.tensor(tokenizer.encode(TEXT), device=device)
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(text), (arguments.steps, 2, 1), generator=generator)
    batches = text[((starts + torch.arange(arguments.length)) % len(text)).to(device)]
    curves = losses(model, batches, compile), losses(eager, batches, lambda function: function)
    print("\nstep  loss     eager's")
    for step, (loss, expected) in enumerate(zip(*curves), 1):
        if step % 5 == 0 or step == 1:
            print(f"{step:4}  {loss:.5f}  {expected:.5f}")
    gap = float((torch.tensor(curves[0]) - torch.tensor(curves[1])).abs().max())
    print(f"The largest difference is {gap:.1e}.")
    if not gap <= 1e-2:
        sys.exit("The loss does not follow eager's.")


if __name__ == "__main__":
    try:
        main()
    except (mlc.MlcError, OSError) as failure:
        sys.exit(f"error: {failure}")

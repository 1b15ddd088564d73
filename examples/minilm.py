"""Compiles a pretrained sentence encoder, and embeds sentences with the emitted kernels."""

import argparse
import copy
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import mlc
from mlc.dialects.levels import LEVELS
from mlc.runtime import timing
from mlc.targets import target_names

SENTENCES = [
    "A man is playing a guitar on stage.",
    "The musician performs a song for the crowd.",
    "The compiler fuses several operators into one kernel.",
    "Merging operations saves the GPU trips to memory.",
]


class Embedder(nn.Module):
    """The encoder, the mean over each sentence's tokens, and a scaling to unit length."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1).to(states.dtype)
        return F.normalize((states * weights).sum(1) / weights.sum(1), dim=1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=target_names(), default="cuda")
    parser.add_argument(
        "--model", metavar="NAME_OR_FOLDER", default="sentence-transformers/all-MiniLM-L6-v2"
    )
    parser.add_argument("--output", metavar="DIR", type=Path, default=Path("build/demo"))
    return parser.parse_args()


def lower_and_save(program: mlc.Program, folder: Path) -> mlc.Program:
    folder.mkdir(parents=True, exist_ok=True)
    for level in LEVELS:
        program = program.lower(level)
        (folder / f"{level}.mlir").write_text(str(program), encoding="utf-8")
    return program


def print_similarities(embeddings: Tensor) -> None:
    print("\nCosine similarities:")
    similarities = F.cosine_similarity(embeddings[:, None].float(), embeddings.float(), dim=2)
    for sentence, row in zip(SENTENCES, similarities):
        print(" ", *(f"{value:6.3f}" for value in row.tolist()), "", sentence)


def relative_error(value: Tensor, reference: Tensor) -> float:
    return float((value.double() - reference.double()).norm() / reference.double().norm())


def main() -> None:
    arguments, device = parse_arguments(), timing.default_device()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    encoder = transformers.AutoModel.from_pretrained(arguments.model, dtype=torch.float16)
    model = Embedder(encoder).eval().to(device)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    inputs = batch["input_ids"], batch["attention_mask"]

    print(f"Compiling {arguments.model} in fp16 to {arguments.target}")
    start, folder = time.perf_counter(), arguments.output / arguments.target
    program = mlc.lower(model, inputs, target=arguments.target, strict=True)
    built = lower_and_save(program, folder).build()
    embeddings = built(*inputs)
    print(
        f"Compiled and ran on {timing.device_name(device)} in {time.perf_counter() - start:.1f} s"
    )
    shutil.rmtree(folder / "sources", ignore_errors=True)
    shutil.copytree(built.directory, folder / "sources")
    print_similarities(embeddings)

    with torch.no_grad():
        eager, exact = model(*inputs), copy.deepcopy(model).double()(*inputs)
    error, eager_error = relative_error(embeddings, exact), relative_error(eager, exact)
    print(f"\nError against eager:   {relative_error(embeddings, eager):.1e}")
    print(f"Error against float64: {error:.1e} (eager's is {eager_error:.1e})")
    print(f"Program: {built.report}")
    print(f"IR:      {folder}/{{{','.join(LEVELS)}}}.mlir")
    print(f"Sources: {folder / 'sources'}/")
    if not error <= 2 * eager_error:
        sys.exit("The error is more than twice eager's.")


if __name__ == "__main__":
    try:
        main()
    except (mlc.MlcError, OSError) as failure:
        sys.exit(f"error: {failure}")

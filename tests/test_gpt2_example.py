"""The GPT-2 example, on a small model with random weights, so that the test needs no download.

`MLC_TEST_GPT2=openai-community/gpt2`, or a folder, runs it in full on that model.
"""

import os
import sys

import torch
import transformers

from examples import gpt2
from mlc import compilation
from tests.test_transformers import evaluated


def save_small_model(folder):
    letters = ["<|endoftext|>", "Ġ", *sorted(set(gpt2.TEXT + gpt2.PROMPT) - {" "})]
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "initializer_range": 0.3}
    config = transformers.GPT2Config(
        vocab_size=len(letters), bos_token_id=0, eos_token_id=0, **sizes
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


def test_it_generates_and_learns_as_eager_does(device, tmp_path, monkeypatch, capsys):
    flags = ["--model", os.environ.get("MLC_TEST_GPT2", str(tmp_path))]
    if "MLC_TEST_GPT2" not in os.environ:
        save_small_model(tmp_path)
        flags += ["--tokens", "6", "--length", "8", "--steps", "50" if device == "cuda" else "5"]
        if device == "cpu":
            monkeypatch.setattr(compilation, "build", evaluated)
    monkeypatch.setenv("MLC_DEBUG", "0")
    monkeypatch.setattr(gpt2.timing, "default_device", lambda: torch.device(device))
    monkeypatch.setattr(sys, "argv", ["gpt2.py", *flags])
    gpt2.main()
    out = capsys.readouterr().out
    assert "Eager generates the same tokens" in out and "The largest difference" in out

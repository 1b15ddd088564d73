"""The demo, on a small model with random weights, so that the test needs no download."""

import sys

import pytest
import transformers

from examples import minilm
from mlc.dialects.levels import LEVELS
from mlc.program import BuiltProgram


@pytest.fixture
def demo(tmp_path, monkeypatch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "is", "for", "to", "."]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["minilm.py", "--model", str(tmp_path), *flags])
        minilm.main()

    return run


def test_it_reports_and_leaves_the_ir_and_sources(demo, target, tmp_path, capsys):
    demo("--target", target)
    out, folder = capsys.readouterr().out, tmp_path / "build/demo" / target
    assert all(sentence in out for sentence in minilm.SENTENCES)
    assert "Error against eager" in out and "0 fallbacks" in out
    assert {path.stem for path in folder.glob("*.mlir")} == set(LEVELS)
    assert (folder / "sources/main.py").is_file()


def test_it_fails_on_wrong_embeddings(demo, monkeypatch):
    call = BuiltProgram.__call__
    monkeypatch.setattr(BuiltProgram, "__call__", lambda *args: call(*args) * 1.01)
    with pytest.raises(SystemExit, match="more than twice eager's"):
        demo()

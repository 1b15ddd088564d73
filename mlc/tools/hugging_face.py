"""Models of `transformers`, with example inputs for text, images and audio."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mlc.errors import ArgumentError, MissingDependencyError, UnsupportedError

_TOKENS = 128
_SAMPLES = 16000
_IMAGE_SIDE = 224


class _Positional(nn.Module):
    """Takes the named inputs by position, and gives only the tensors among the outputs."""

    def __init__(self, model: nn.Module, names: list[str], settings: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        outputs = self.model(**dict(zip(self.names, inputs)), **self.settings)
        return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]


def load(
    name: str, dtype: str | None, batch: int, length: int | None
) -> tuple[nn.Module, list[Tensor]]:
    try:
        import transformers
    except ImportError as error:
        raise MissingDependencyError("transformers", "pip install 'transformers>=5'") from error
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(
        name, dtype=dtype or "auto", trust_remote_code=False
    )
    accepted = inspect.signature(model.forward).parameters
    names = [model.main_input_name]
    if hasattr(model.config, "text_config") and hasattr(model.config, "vision_config"):
        names = ["input_ids", "pixel_values"]
    if "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    settings = {"use_cache": False} if "use_cache" in accepted else {}
    inputs = [_example(model, name, batch, length) for name in names]
    return _Positional(model, names, settings).eval(), inputs


def _example(model: Any, name: str, batch: int, length: int | None) -> Tensor:
    config = model.config
    match name:
        case "input_ids" | "decoder_input_ids":
            text = config.get_text_config()
            limit = getattr(text, "max_position_embeddings", None)
            if length and limit and length > limit:
                raise ArgumentError(f"--length is {length}, but the model has {limit} positions")
            return torch.randint(text.vocab_size, (batch, length or min(_TOKENS, limit or _TOKENS)))
        case "pixel_values":
            vision = getattr(config, "vision_config", config)
            side = getattr(vision, "image_size", _IMAGE_SIDE)
            sides = (side, side) if isinstance(side, int) else side
            shape = (getattr(vision, "num_channels", 3), *sides)
        case "input_features" if hasattr(config, "num_mel_bins"):
            shape = (config.num_mel_bins, 2 * config.max_source_positions)
        case "input_values":
            shape = (length or _SAMPLES,)
        case _:
            raise UnsupportedError(
                f"mlc has no example for the input {name!r}; give the model as file.py:function"
            )
    return torch.randn(batch, *shape, dtype=model.dtype)

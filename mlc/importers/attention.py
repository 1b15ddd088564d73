"""The operators that attention is traced as, so that it reaches the importer whole.

PyTorch picks an implementation before any backend sees the graph, and some are spelled out as
twenty ops. These operators are opaque, and their results have eager's strides.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mlc.importers.random import RANDOM, new_seed
from mlc.importers.stand_ins import define, widened
from mlc.torch_internals import is_transformed

SDPA: Any = torch.ops.aten.scaled_dot_product_attention.default

_FUSED_RANKS = (3, 4) if torch.__version__ >= "2.14" else (4,)
_MOST_SPELLED_OUT_KEYS = 1024
"""Without a kernel for them, gradients store all scores. Past this, the vendor's kernels run."""


def eager_attention(*args: Any, **kwargs: Any) -> Tensor:
    return SDPA._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def drop_threshold(rate: float) -> int:
    """A weight is dropped if its 16 random bits, as a signed number, are below this."""
    return min(round(rate * 2**16), 2**16 - 1) - 2**15


def keep_factor(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def _is_added(mask: Tensor | None) -> bool:
    """Such a mask may be huge, so scores must cancel against the shift before all else."""
    return mask is not None and mask.dtype is not torch.bool


def _for_heads_of(q: Tensor, x: Tensor) -> Tensor:
    """Keys or values, widened, and repeated for the heads that share them."""
    return widened(x).repeat_interleave(q.size(-3) // x.size(-3), -3)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = widened(q) @ _for_heads_of(q, k).mT * scale
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    if causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
    return scores


def _dropped(weights: Tensor, seed: Tensor | None, rate: float) -> Tensor:
    """Two queries and two keys share a call of Philox, which suits kernels that walk either way."""
    if seed is None:
        return weights
    *batch, queries, keys = weights.shape
    squares = [*batch, (queries + 1) // 2, (keys + 1) // 2]
    bits = RANDOM(seed, [*squares, 4], 16).view(*squares, 2, 2).transpose(-3, -2)
    bits = bits.flatten(-2).flatten(-3, -2)[..., :queries, :keys]
    return weights * (bits.to(torch.int16) >= drop_threshold(rate)) * keep_factor(rate)


def _weights(scores: Tensor, shift: Tensor | None, offset: Tensor) -> Tensor:
    return ((scores if shift is None else scores - shift) * math.log2(math.e) + offset).exp2()


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Any, *options: Any) -> Any:
    """The result, and for each row a `shift` and an `offset`: see `_weights`."""
    rate, causal, scale = options
    scores = _scores(q, k, mask, causal, scale)
    shift = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    total = (scores - shift).exp().sum(-1, keepdim=True)
    offset = torch.where(total == 0, -math.inf, -total.log2())
    if not _is_added(mask):
        shift, offset = torch.zeros_like(shift), offset - shift * math.log2(math.e)
    mixed = _dropped(_weights(scores, shift, offset), seed, rate) @ _for_heads_of(q, v)
    return mixed.to(q.dtype), shift, offset


def _forward_types(q: Tensor, k: Tensor, v: Tensor, mask: Any, _: Any, *options: Any) -> Any:
    rate, causal, scale = options
    grouped = bool(q.size(-3) != k.size(-3))
    like = eager_attention(q, k, v, mask, rate, causal, scale=scale, enable_gqa=grouped)
    rows = (widened(q).new_empty((*q.shape[:-1], 1)) for _ in range(2))
    return q.new_empty_strided(like.shape, like.stride()), *rows


class Saved(NamedTuple):
    """The arguments of `BACKWARD` after the gradient: tensors, or values once it is imported."""

    q: Any
    k: Any
    v: Any
    mask: Any
    seed: Any
    result: Any
    shift: Any
    offset: Any
    rate: float
    causal: bool
    scale: float


def _score_gradient(grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
    """With the weights that multiplied the values."""
    scores = _scores(saved.q, saved.k, saved.mask, saved.causal, saved.scale)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    spread = _dropped(widened(grad) @ _for_heads_of(saved.q, saved.v).mT, saved.seed, saved.rate)
    along = (weights * spread).sum(-1, keepdim=True)
    return weights * (spread - along), _dropped(weights, saved.seed, saved.rate)


def _gradients(grad: Tensor, saved: Saved) -> list[Tensor]:
    """Of the queries, the keys and the values, with all scores written out."""
    q, k, v = saved.q, saved.k, saved.v
    of_scores, weights = _score_gradient(grad, saved)
    of_scores = of_scores * saved.scale
    by_head = of_scores @ _for_heads_of(q, k), of_scores.mT @ widened(q), weights.mT @ widened(grad)
    return [found.unflatten(-3, (x.size(-3), -1)).sum(-3) for x, found in zip((q, k, v), by_head)]


def _backward(grad: Tensor, *arguments: Any) -> Any:
    found = _gradients(grad, Saved(*arguments))
    return tuple(torch.empty_like(x).copy_(gradient) for x, gradient in zip(arguments, found))


# All three name their arguments as `scaled_dot_product_attention` does.
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? seed"
_OPTIONS = "float dropout_p, bool is_causal, float scale"
_RESULTS = "(Tensor, Tensor, Tensor)"
ATTENTION = define(
    "attention", str(SDPA._schema).removeprefix(SDPA._schema.name), eager_attention, eager_attention
)
FORWARD = define(
    "attention_forward", f"({_INPUTS}, {_OPTIONS}) -> {_RESULTS}", _forward, _forward_types
)
BACKWARD = define(
    "attention_backward",
    f"(Tensor grad, {_INPUTS}, Tensor result, Tensor? shift, Tensor offset, {_OPTIONS})"
    f" -> {_RESULTS}",
    _backward,
    lambda grad, q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))),
)


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *options: Any) -> Tensor:
        rate, _, _ = ctx.options = options
        seed = new_seed(q.device) if rate else None
        result, shift, offset = FORWARD(q, k, v, mask, seed, *options)
        shift = shift if _is_added(mask) else None
        ctx.save_for_backward(q, k, v, mask, seed, result, shift, offset)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        grad, saved = grads[0], Saved(*ctx.saved_tensors, *ctx.options)
        of_mask = None
        if ctx.needs_input_grad[3]:
            of_scores, _ = _score_gradient(grad, saved)
            of_mask = of_scores.sum_to_size(saved.mask.shape).to(saved.mask.dtype)
        # Scores that are computed again round differently, and only half precision hides that.
        found = BACKWARD(grad, *saved) if grad.itemsize == 2 else _gradients(grad, saved)
        return *found, of_mask, None, None, None


def traced_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `scaled_dot_product_attention` while a graph is traced."""
    q, k, v, _ = args = (query, key, value, attn_mask)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    # Comparing the lengths also makes them one symbol, which not every vendor kernel's check does.
    if q.is_nested or is_transformed() or k.size(-2) != v.size(-2):
        return eager_attention(*args, dropout_p, is_causal, **options)
    for x in (q, k, v):  # Kernels are built for one width of a head, and one grouping of heads.
        int(x.size(-1))
        if enable_gqa:
            int(x.size(-3))
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in args)
    if not (trains or dropout_p):
        return ATTENTION(*args, dropout_p, is_causal, **options)
    # Where eager has no fused kernel, its gradient is more exact than a fused one would be.
    if not _is_regular(q, k, v, enable_gqa) or _needs_vendor(q, k):
        return eager_attention(*args, dropout_p, is_causal, **options)
    scale = 1 / math.sqrt(int(q.size(-1))) if scale is None else scale
    settings = float(dropout_p), is_causal, float(scale)
    if _is_fused_in_eager(*args, dropout_p):
        return _Trained.apply(*args, *settings)  # pyright: ignore[reportReturnType]
    # Eager then saves values of its own, so the model may overwrite these three.
    result: Any = _Trained.apply(q.clone(), k.clone(), v, attn_mask, *settings)
    return result.clone()


def _is_fused_in_eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float) -> bool:
    """For regular operands. In doubt it says no, which costs only memory."""
    switches, width = torch.backends.cuda, int(q.size(-1))
    has_flash = switches.flash_sdp_enabled() and width == int(v.size(-1))
    if q.is_cpu:
        return has_flash and not rate and not (mask is not None and mask.requires_grad)
    if q.dtype is torch.float64 or q.dim() != 4:
        return False
    if has_flash and q.itemsize == 2 and width <= 256 and mask is None:
        return True
    is_aligned = width % 8 == 0 and int(v.size(-1)) % 8 == 0
    is_grouped = not statically_known_true(q.size(-3) == k.size(-3))
    return switches.mem_efficient_sdp_enabled() and is_aligned and not is_grouped


def _is_regular(q: Tensor, k: Tensor, v: Tensor, is_grouped: bool) -> bool:
    """Whether the three have heads and contiguous rows, and none is empty or broadcast."""
    for x in (q, k, v):
        if x.dim() not in _FUSED_RANKS or x.numel() == 0:
            return False
        if not statically_known_true(x.stride(-1) == 1):
            return False
    shared = -3 if is_grouped else -2
    return k.shape[:-2] == v.shape[:-2] and q.shape[:shared] == k.shape[:shared]


def _needs_vendor(q: Tensor, k: Tensor) -> bool:
    if q.device.type != "cuda":
        return False
    has_kernel = q.itemsize == 2 and torch.cuda.get_device_capability(q.device) == (9, 0)
    return not (has_kernel and q.size(-1) <= 256) and bool(k.size(-2) > _MOST_SPELLED_OUT_KEYS)

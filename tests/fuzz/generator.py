"""A Hypothesis strategy for PyTorch programs. Eager runs each line, and rejects what is not valid.

In a template, `‹a¦b›` is a choice, and `{...}` is evaluated: `x` names the main operand, `s` is its
shape, `d` and `e` are dimensions of it, `n` is the text of its size along `d`, and `N` is a
size. The functions are the methods of `Writer`.

A last bit may differ from eager's, and a function with a jump would turn that into a false alarm.
So each storage has a grade, and such functions take only values that were never rounded.
"""

import itertools
import math
import re
from contextlib import suppress

import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from tests.fuzz.cases import DTYPES, FLOATS, Case, Input, namespace

ROUNDED, EXACT, WHOLE = range(3)
SIZES = (3, 8, 2, 5, 16, 1, 4, 7, 17, 24, 32, 33, 64, 72, 130)
RARE_SIZES = (0, 1, 256, 515, 1030, 4100, 17000)
LAYOUTS = ("transposed", "gaps", "stepped", "misaligned", "broadcast")
MOST_ELEMENTS, LARGEST = 70_000, 500
MOST_SCORES = 50_000_000
"""The evaluator holds several copies of an attention's scores."""

# Each kind gives its grade for operands that are ROUNDED, EXACT and WHOLE, or None to refuse them.
KINDS = {
    "move": (ROUNDED, EXACT, WHOLE),
    "kink": (ROUNDED, EXACT, WHOLE),  # Its gradient jumps.
    "ring": (ROUNDED, ROUNDED, WHOLE),
    "smooth": (ROUNDED, ROUNDED, ROUNDED),
    "jump": (None, EXACT, WHOLE),
}
TEMPLATES = {
    "view": """
        move {x}.transpose({d}, {e})‹¦.contiguous()›
        move {x}.‹flatten({min(d, e)}, {max(d, e)})¦unflatten({d}, (‹2, -1¦-1, 2¦-1, 4¦3, -1›))›
        move {x}.reshape(‹-1¦{n}, -1¦-1, {n}¦{x}.shape[::-1]›)
        move {x}[{":, " * d}‹1:¦:-1¦::2¦1::3¦2:5¦-3:¦:{n} // 2¦{n} // 2:¦0¦-1¦None›]
        move {x}[{":, " * d}‹-({n} // 2):¦3 - {n}:¦-{n}:-1¦-({n} // 2)::2¦-({n} // 2)¦{n} - 3›]
        move {x}.unsqueeze({d}).expand(*{x}.shape[:{d}], ‹2¦3¦{n}›, *{x}.shape[{d}:])
        move {x}.‹flip({d})¦roll(‹1¦-2¦5›, {d})¦repeat_interleave(2, {d})¦tile(‹2¦2, 1›)¦clone()›
        move {x}.‹diagonal(‹0¦1¦-2›, {d}, {e})¦unfold({d}, ‹2¦3›, ‹1¦2¦3›)¦tril(‹0¦-1›)¦triu(1)›
        move {x}.‹chunk(‹2¦3›, {d})[‹0¦1¦-1›]¦squeeze({d})¦movedim({d}, {e})¦diag_embed()›
        move torch.cat([{x}, ‹{x}¦{like(*s)}¦{like(*s[:d], N, *s[d + 1:])}¦{y()}, {x}›], {d})
        move torch.stack([{x}, {like(*s)}], ‹{d}¦-1›)
        move F.pad({x}, (‹1, 2¦0, 3¦-1, 2¦2, 0, 1, 1›), ‹value=‹0¦1¦-2›¦'reflect'¦'replicate'›)
        move {x}.to(‹{pick(FLOATS)}¦f32›)""",
    "map": """
        ring ‹{x} ‹+¦-¦*› {y()}¦{y()} ‹+¦-¦*› {x}¦torch.add({x}, {y()}, alpha=2)›
        ring ‹{x} ‹+ 1¦* 2¦* -1¦* 0¦+ 0¦* 1¦** 2¦+ {n}›¦1 - {x}¦-{x}›
        ring {x} ‹+¦*› (torch.arange({x}.shape[-1], device={x}.device) % 3)
        smooth {x} ‹* 0.3¦/ 3¦+ 0.1¦/ {n}¦/ ({y()} ** 2 + 1)›
        smooth {x}.‹tanh()¦sigmoid()¦erf()¦atan()¦tanh().exp()¦tanh().sin()¦sigmoid().log1p()›
        smooth ({x} * {x} + 1).‹sqrt()¦rsqrt()¦log()¦reciprocal()¦pow(0.3)›
        smooth F.‹gelu({x})¦gelu({x}, approximate='tanh')¦silu({x})¦softplus({x})¦glu({x}, {d})›
        kink {x}.‹relu()¦abs()¦clamp(-1, 2)¦clamp(min=0)¦maximum({y()})¦minimum({y()})›
        move ‹torch.where({mask(s)}, {x}, ‹{y()}¦0›)¦{x}.masked_fill({mask(s)}, ‹0¦-2›)›
        jump {x} ‹>¦<=¦==¦!=› ‹{y()}¦0¦1¦0.5›
        jump {x}.‹floor()¦ceil()¦round()¦trunc()¦sign()¦isnan()¦isinf()¦bool()¦logical_not()›
        jump {x}.nan_to_num(0, 0, 0).long().to({pick(DTYPES)})
        jump ‹{x} ‹//¦%› ‹2¦-4›¦{x}.fmod(3)¦{x} ‹&¦|¦^› {y()}¦~{x}¦{x} ‹<<¦>>› 2›""",
    "reduce": """
        ring {x}.sum(‹{d}¦{d}, True¦({d}, {e})¦¦{d}, dtype=f32›)
        ring ‹{x}.cumsum({d})¦{x} - {x}.sum({d}, True)›
        kink {x}.‹amax¦amin›(‹{d}¦{d}, True¦({d}, {e})›)
        kink {x}.‹max({d})¦cummax({d})¦sort(dim={d}, stable=True, descending=‹True¦False›)›[0]
        jump {x}.‹argmax({d})¦argmin({d}, True)¦any({d})¦all({d})¦argsort(dim={d}, stable=True)›
        smooth ‹({x}.tanh() / {n} + 1).‹prod¦cumprod›({d})¦({x} * {x} + 1).norm(dim={d})›
        smooth {x}.mean(‹{d}¦{d}, True¦({d}, {e}), True¦›)
        smooth {x}.‹softmax({d})¦log_softmax({d})¦logsumexp({d})¦var({d}, correction=0)›""",
    "index": """
        move {x}.index_select({d}, {index(N)} % {n})
        move {x}.gather({d}, {index(*s[:d], N, *s[d + 1:])} % {n})
        move {x}[{":, " * d}{index(*pick([(N,), (N, 2), (1,)]))} % {n}‹¦ - {n}›]
        move {x}[‹{index(N)}¦{index(2, 1)}› % {x}.shape[0], ..., {index(N)} % {x}.shape[-1]]
        move F.embedding({index(N, 3)} % {x}.shape[0], {x})
        move {x}.index_copy({d}, {shuffle(s[d])}[::2], {like(*s)}[{":, " * d}::2])
        move {x}.scatter(-1, {shuffle(*s)}[..., :2], ‹1¦{like(*s)}[..., :2]›)
        ring {x}.index_add({d}, {index(N)} % {n}, {like(*s[:d], N, *s[d + 1:])})
        ring {x}.scatter_add({d}, {index(*s)} % {n}, {like(*s)})
        kink {x}.scatter_reduce({d}, {index(*s)} % {n}, {like(*s)}, '‹amax¦amin›')""",
    "write": """
        ring {x}‹¦[{":, " * d}‹1:¦::2¦0¦:-1›]›.‹add_(1)¦mul_(2)¦neg_()¦zero_()¦fill_(3)›
        ring {x}.‹add_¦mul_¦sub_¦copy_›(‹{y()}¦{x}.flip({d})¦{x}.sum({d}, True)›)
        move {x}[{":, " * d}‹1:] = {x}[{":, " * d}:-1].clone()¦-1] = {like(*s[:d], *s[d + 1:])}›
        move {x}[{":, " * d}‹-({n} // 2):¦-({n} // 2)¦3 - {n}:-1›] = 1
        move {x}[{like(*s[:d], s[d], dtype="i1")}] = {like(*s[d + 1:])}
        move ‹{x}[{shuffle(s[0])}[:2]] = ‹1¦{like(*s[1:])}›¦{x}.masked_fill_({mask(s)}, 2)›
        ring {x}.index_add_({d}, {index(N)} % {n}, {like(*s[:d], N, *s[d + 1:])})
        smooth {x}.‹tanh_()¦div_(3)›""",
    "fallback": """
        smooth {x}‹¦.flatten()¦.transpose({d}, {e})¦.reshape({n}, -1)¦[1:]›.clamp(-2, 2).i0()
        jump {x}‹¦.flatten()¦.transpose({d}, {e})¦.reshape({n}, -1)¦[1:]›.detach().mode(‹0¦-1›)[0]
        move {x}‹¦.flatten()¦[1:]›.detach().view(torch.uint8).view({x}.dtype)
        ring {x}.double().reshape(-1, {x}.shape[-1]) @ {like(s[-1], N, dtype="f64")}""",
    "layer": """
        ring ‹{x} @ {like(s[-1], N)}¦{like(N, s[-2])} @ {x}¦{x} @ {x}.mT¦{x} @ {like(s[-1])}›
        ring ‹{x} @ {like(*s[:-2], s[-1], N)}¦{x}.mT @ {like(*s[:-1], N)}›
        ring torch.einsum('‹...i,ji->j...¦...i,ji->...ij¦i...,ji->...j›', {x}, {like(N, s[-1])})
        ring F.linear({x}, {like(N, s[-1])}‹¦, {like(N)}›)
        smooth F.silu({x} @ {like(s[-1], N)}) * ({x} @ {like(s[-1], N)})
        smooth F.glu(F.linear({x}, {like(2 * N, s[-1])}‹¦, {like(2 * N)}›))
        smooth F.‹layer_norm¦rms_norm›({x}, {x}.shape[-1:], ‹None¦{like(s[-1])}›, eps=0.1)
        smooth F.‹group_norm({x}, ‹1¦2›¦batch_norm({x}, None, None, training=True›, eps=0.1)
        smooth F.cross_entropy({x}, {index(s[0], *s[2:])} % {x}.shape[1])""",
    "attention": """
        smooth {SDPA}({x}, {like(*s)}, {like(*s)}‹¦, is_causal=True¦, scale=0.25›)
        smooth {SDPA}({x}, {keys(N)}, {keys(N)}, ‹is_causal=True¦{like(s[-2], N)}¦{mask((1, N))}›)
        smooth {SDPA}({x}, {keys(N)}[:, :1], {keys(N)}[:, :1], enable_gqa=True)
        smooth ({x} @ {keys(N)}.mT ‹/ 8¦* 0.1 + {like(N)}›).‹¦tanh().›softmax(-1) @ {keys(N)}""",
    "image": """
        ring F.conv{len(s) - 2}d({x}, {filter(N, s[1])}, ‹None¦{like(N)}›, ‹1¦2›, ‹0¦1¦2›, ‹1¦1¦2›)
        ring F.conv{len(s) - 2}d({x}, {filter(s[1], 1)}, None, ‹1¦2›, ‹0¦1›, 1, {s[1]})
        ring F.conv{len(s) - 2}d({x}, {filter(2 * N, s[1] // 2)}, padding=1, groups=2)
        ring F.conv_transpose{len(s) - 2}d({x}, {filter(s[1], N)}, None, ‹1¦2›, ‹0¦1›)
        kink F.max_pool2d({x}, ‹2¦3›, ‹1¦2›, ‹0¦1›, ceil_mode=‹False¦True›)
        smooth F.‹avg_pool2d({x}, ‹2¦3›, ‹1¦2›, ‹0¦1›)¦adaptive_avg_pool2d({x}, ‹1¦3›)›
        smooth F.interpolate({x}, scale_factor=‹2¦1.5¦0.5›, mode='‹nearest¦bilinear›')""",
}
PLAIN_GROUPS = ("map", "view", "reduce", "index", "write", "view", "map")
HEAVY_GROUPS = ("layer", "layer", "attention", "image", "fallback")
TANGLED_GROUPS = ("view", "index", "write", "fallback", "map", "write", "view", "layer", "fallback")


def storage(tensor):
    return tensor.untyped_storage()._cdata


class Writer:
    def __init__(self, draw):
        self.draw = draw
        self.gradients = self.one_in(3)
        self.special = not self.gradients and self.one_in(8)
        self.tangled = not self.special and self.one_in(4)
        """Many lines read and write the same few values, which tries the planning of memory."""
        self.dtype = self.pick(["f32", "f16", "bf16", "f32", "f16", *DTYPES])
        self.sizes = [self.pick(RARE_SIZES if self.one_in(12) else SIZES) for _ in range(4)]
        self.names, self.values, self.grades = namespace(), {}, {}
        self.lines, self.inputs, self.operands = [], {}, []

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def one_in(self, count):
        return self.pick(range(count)) == count - 1

    def new(self, shape, dtype, values=None):
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError("too large")
        values = values or self.pick(["special" if self.special else "normal"] * 2 + ["whole"])
        layout = self.pick(["dense"] * 8 + ["transposed", *LAYOUTS])
        name = f"x{len(self.inputs)}"
        self.inputs[name] = spec = Input(tuple(shape), dtype, values, layout)
        tensor = spec.make(torch.Generator().manual_seed(len(self.inputs)), {})
        self.values[name] = tensor.requires_grad_(self.gradients and dtype in FLOATS)
        self.grades[storage(tensor)] = WHOLE if values == "whole" or dtype not in FLOATS else EXACT
        return name

    def operand(self, fits, shape, dtype):
        """An earlier value that fits, or a new input."""
        known = [name for name, value in self.values.items() if fits(value)]
        reused = known and not self.one_in(3)
        self.operands.append(self.pick(known[::-1]) if reused else self.new(shape, dtype))
        return self.operands[-1]

    def like(self, *shape, dtype=None):
        dtype = dtype or next(name for name in DTYPES if DTYPES[name] == self.x.dtype)
        return self.operand(
            lambda v: (v.shape, v.dtype) == (shape, DTYPES[dtype]) and v is not self.x, shape, dtype
        )

    def broadcast(self, shape):
        return [
            1 if self.one_in(4) else n for n in shape[self.pick([0, 0, *range(len(shape) + 1)]) :]
        ]

    def y(self):
        """Broadcasts to the main operand."""

        def fits(value):
            pairs = zip(value.shape[::-1], self.x.shape[::-1])
            return value.ndim <= self.x.ndim and all(a in (1, b) for a, b in pairs)

        dtype = self.pick(DTYPES) if self.one_in(4) else self.dtype
        return self.operand(fits, self.broadcast(self.x.shape), dtype)

    def mask(self, shape):
        return self.like(*self.broadcast(shape), dtype="i1")

    def index(self, *shape):
        return self.like(*shape, dtype="i64")

    def shuffle(self, *shape):
        """Indices without repeats, since eager leaves open which write of several stays."""
        return self.new(shape, "i64", "permutation")

    def keys(self, count):
        return self.like(*self.x.shape[:-2], count, self.x.shape[-1])

    def filter(self, *channels):
        return self.like(*channels, *(self.pick([3, 1, 2]) for _ in self.x.shape[2:]))

    def fill(self, template, name):
        shape = tuple(self.x.shape)
        d, e = (self.pick(range(len(shape) or 1)) for _ in "de")
        scope = {method: getattr(self, method) for method in vars(Writer)}
        scope |= {"x": name, "s": shape, "d": d, "e": e, "n": f"{name}.shape[{d}]"}
        scope |= {"N": self.pick(self.sizes)}
        scope |= {"FLOATS": FLOATS, "DTYPES": DTYPES, "SDPA": "F.scaled_dot_product_attention"}
        while "‹" in template:
            template = re.sub("‹([^‹›]*)›", lambda m: self.pick(m[1].split("¦")), template)
        return re.sub(r"\{(.*?)\}", lambda m: str(eval(m[1], scope)), template)

    def add_line(self, group):
        kind, template = self.pick(TEMPLATES[group].strip().splitlines()).split(maxsplit=1)
        used = ["x0", *(name for name in self.values if name[0] == "v")]
        name = self.pick((used[1:2] or used if self.tangled else used[-1:]) * len(used) + used)
        self.x, self.operands = self.values[name], [name]
        if group in ("attention", "image") and self.x.ndim < 3 + self.one_in(2):
            name = self.like(self.pick([2, 1]), *(self.pick(self.sizes) for _ in range(3)))
            self.x = self.values[name]
        text = self.fill(template, name)
        operands = [self.values[name] for name in self.operands]
        if group == "attention":
            keys = max(value.shape[-2] for value in operands if value.ndim > 1)
            if math.prod(self.x.shape[:-1]) * keys > MOST_SCORES:
                return
        kind = "jump" if kind == "kink" and self.gradients else kind
        grade = KINDS[kind][min(self.grades[storage(value)] for value in operands)]
        if grade is None:
            return
        if group == "write":
            apart = all(storage(value) != storage(self.x) for value in operands[1:])
            if apart and not overlaps_itself(self.x):
                exec(text, self.names, self.values)
                self.grades[storage(self.x)] = grade
                self.lines.append(text)
            return
        value = eval(text, self.names, self.values)
        if value.numel() > MOST_ELEMENTS or value.ndim > 5 or value.dtype not in DTYPES.values():
            return
        if value.is_floating_point():
            tame = value.nan_to_num(0, 0, 0) if self.special else value
            if not (tame.abs() < LARGEST).all():
                return
        self.grades.setdefault(storage(value), grade if value.is_floating_point() else WHOLE)
        self.values[result := f"v{len(self.lines)}"] = value
        self.lines.append(f"{result} = {text}")


def overlaps_itself(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(
        tensor.shape, tensor.stride()
    )
    return places.unique().numel() < tensor.numel()


@st.composite
def cases(draw):
    writer = Writer(draw)
    shape = [writer.pick(writer.sizes) for _ in range(writer.pick([2, 3, 4, 2, 1, 3]))]
    while math.prod(shape) > MOST_ELEMENTS // 2:
        shape.pop(0)
    writer.new(shape, writer.dtype)
    groups = PLAIN_GROUPS + (() if writer.special else HEAVY_GROUPS)
    groups = TANGLED_GROUPS if writer.tangled else groups
    length = writer.pick([4, 6, 8, 2, 10, 14])
    for _ in range(3 * length):
        with suppress(RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            if len(writer.lines) < length:
                writer.add_line(writer.pick(groups))
    values = [name for name in writer.values if name[0] == "v"]
    unused = [v for v in values if len(re.findall(rf"\b{v}\b", " ".join(writer.lines))) == 1]
    results = [name for name in values if name in unused or writer.one_in(6)]
    assume(results)
    symbolic = [n for n in writer.sizes if n > 1 and not writer.one_in(3)] * writer.one_in(3)
    resized = {n: n + writer.pick([1, 8, 3, 24, -(n // 3), 1 - n]) for n in symbolic}
    seed = writer.pick(range(100))
    gradients = any(writer.values[name].requires_grad for name in results)
    return Case(writer.lines, results, writer.inputs, gradients, resized, seed).pruned()


def generate(start, batch=40):
    """Cases without end. Hypothesis often varies an earlier example, and those are left out."""
    found = []
    quiet = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    for number in itertools.count():

        @seed(f"{start}.{number}")
        @settings(max_examples=batch, phases=[Phase.generate], **quiet)
        @given(cases())
        def collect(case):
            if all(2 * len({*case.lines} & {*other.lines}) < len(case.lines) for other in found):
                found.append(case)

        collect()
        yield from found[1:]  # The first is always the simplest.
        found.clear()

"""Integer expressions for sizes and indices, kept in a normal form.

An expression is a polynomial whose factors are symbols, `floordiv`, `mod` and `max`. Constants
are plain `int`s, so static shapes pay nothing. Every symbol is non-negative and every divisor
positive. A symbol made with an extent is an index below that extent, which is what lets
`(64*row + column) floordiv 64` become `row`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

type Monomial = tuple[Atom, ...]
type Terms = dict[Monomial, int]

_cached = lru_cache(maxsize=1 << 16)


class Atom:
    """A factor: `kind` is "symbol", "floordiv", "mod" or "max"."""

    __slots__ = ("_hash", "is_index", "kind", "left", "names", "right", "text")

    def __init__(self, kind: str, left: Any, right: Any) -> None:
        # A symbol holds its name and its extent (or None); the others hold their operands.
        self.kind, self.left, self.right = kind, left, right
        self._hash = hash((kind, left, right))
        if kind == "symbol":
            self.text: str = left
            self.names: frozenset[str] = frozenset([left])
            self.is_index: bool = right is not None
        else:
            self.text = _spell(kind, left, right)
            self.names = symbols(left) | symbols(right)
            self.is_index = _has_index(left) or _has_index(right)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Atom)
            and (self.kind, self.left, self.right) == (other.kind, other.left, other.right)
        )


class Expr:
    """A sum of terms that is not a constant. Build one with `symbol` and the operators."""

    __slots__ = ("_hash", "names", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.names = frozenset(n for factors, _ in terms for a in factors for n in a.names)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __repr__(self) -> str:
        return _text(self)

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divmod(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divmod(other, self)[1]


type Size = int | Expr


@_cached
def symbol(name: str) -> Expr:
    return from_atom(Atom("symbol", name, None))


@_cached
def index(name: str, extent: Size) -> Size:
    """A symbol that runs from 0 up to `extent`."""
    return 0 if extent == 1 else from_atom(Atom("symbol", name, extent))


def from_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def as_atom(value: Size) -> Atom | None:
    """The atom that `value` consists of, if it is nothing more."""
    if isinstance(value, Expr) and len(value.terms) == 1:
        factors, coefficient = value.terms[0]
        if coefficient == 1 and len(factors) == 1:
            return factors[0]
    return None


def symbols(value: Size) -> frozenset[str]:
    return value.names if isinstance(value, Expr) else frozenset()


def atoms(value: Size) -> Iterator[Atom]:
    """Every `floordiv`, `mod` and `max`, the outer ones first."""
    for factors, _ in _terms(value):
        for atom in factors:
            if atom.kind != "symbol":
                yield from (atom, *atoms(atom.left), *atoms(atom.right))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def round_up(a: Size, multiple: int) -> Size:
    return ceil_div(a, multiple) * multiple


def maximum(a: Size, b: Size) -> Size:
    if non_negative(a - b):
        return a
    if non_negative(b - a):
        return b
    return from_atom(Atom("max", *sorted((a, b), key=str)))


def minimum(a: Size, b: Size) -> Size:
    return a + b - maximum(a, b)


@_cached
def non_negative(value: Size) -> bool:
    """Whether `value >= 0` can be proved."""
    if isinstance(value, int):
        return value >= 0
    low = limits(value)[0]
    return all(c > 0 and all(map(_atom_non_negative, f)) for f, c in _terms(low))


@_cached
def within(value: Size, extent: Size) -> bool:
    """Whether `0 <= value < extent` can be proved."""
    return non_negative(value) and non_negative(extent - 1 - value)


@_cached
def limits(value: Size) -> tuple[Size, Size]:
    """A lower and an upper limit of `value` over all its indices."""
    low: Size = 0
    high: Size = 0
    for factors, coefficient in _terms(value):
        if len(factors) > 1 and not all(map(_atom_non_negative, factors)):
            least = most = _from_terms({factors: 1})
        else:
            ends = [_atom_limits(atom) for atom in factors]
            least, most = product(end[0] for end in ends), product(end[1] for end in ends)
        low += coefficient * (least if coefficient > 0 else most)
        high += coefficient * (most if coefficient > 0 else least)
    return low, high


def substitute(value: Size, values: Mapping[str, Size]) -> Size:
    """Replaces symbols by name, all at once, and simplifies."""
    if isinstance(value, int):
        return value
    used = tuple((name, values[name]) for name in sorted(value.names) if name in values)
    return _substitute(value, used) if used else value


@_cached
def plain(value: Size) -> Size:
    """`value` without its indices' extents, which is how the IR stores and prints it."""
    return substitute(value, {name: symbol(name) for name in symbols(value)})


def evaluate(value: Size, values: Mapping[str, Any], larger: Callable[..., Any] = max) -> Any:
    """Computes `value` from anything that has Python's integer operators, tensors too."""

    def factor(atom: Atom) -> Any:
        if atom.kind == "symbol":
            return values[atom.left]
        a, b = evaluate(atom.left, values, larger), evaluate(atom.right, values, larger)
        if atom.kind == "max":
            return larger(a, b)
        if isinstance(b, int) and b == 0:  # The size of an empty tensor, as in `_divmod`.
            return 0
        return a // b if atom.kind == "floordiv" else a % b

    return sum(math.prod(map(factor, factors), start=c) for factors, c in _terms(value))


def split_linear(value: Size, names: Iterable[str]) -> tuple[dict[Atom, Size], Size] | None:
    """Writes `value` as a weighted sum of the atoms that use `names`, plus a rest."""
    wanted = frozenset(names)
    weights: dict[Atom, Size] = {}
    rest: Size = 0
    for factors, coefficient in _terms(value):
        varying = [atom for atom in factors if atom.names & wanted]
        weight = _from_terms({tuple(a for a in factors if a not in varying): coefficient})
        if len(varying) > 1:
            return None
        if varying:
            weights[varying[0]] = weights.get(varying[0], 0) + weight
        else:
            rest += weight
    return weights, rest


def render(value: Size, spell: Callable[[str, Size, Size], str] | None = None) -> str:
    """`value` as text. `spell` writes a `floordiv`, `mod` or `max` in another language."""
    if isinstance(value, int):
        return str(value)
    text = ""
    for factors, coefficient in value.terms:
        parts = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
        alone = len(factors) == 1 and not parts and (coefficient > 0 or bool(text))
        for atom in factors:
            if atom.kind == "symbol":
                parts.append(atom.text)
            else:
                part = spell(atom.kind, atom.left, atom.right) if spell else atom.text
                parts.append(part if alone else f"({part})")
        plus, minus = (" + ", " - ") if text else ("", "-")
        text += (minus if coefficient < 0 else plus) + "*".join(parts)
    return text


def render_operand(value: Size, spell: Callable[[str, Size, Size], str] | None = None) -> str:
    """Like `render`, in parentheses unless it is a number or a name."""
    text = render(value, spell)
    return text if text.isidentifier() or text.isdigit() else f"({text})"


_text = _cached(render)


def _spell(kind: str, a: Size, b: Size) -> str:
    return f"max({a}, {b})" if kind == "max" else f"{render_operand(a)} {kind} {render_operand(b)}"


def _terms(value: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(value, Expr):
        return value.terms
    return (((), value),) if value else ()


def _from_terms(terms: Terms) -> Size:
    kept = [term for term in terms.items() if term[1]]
    if not any(factors for factors, _ in kept):
        return kept[0][1] if kept else 0
    return Expr(tuple(sorted(kept, key=_term_order)))


def _term_order(term: tuple[Monomial, int]) -> tuple[int, int, list[str]]:
    """Those with the most factors come first, and then those with the largest coefficient."""
    factors, coefficient = term
    return -len(factors), -abs(coefficient), [atom.text for atom in factors]


def _has_index(value: Size) -> bool:
    return any(atom.is_index for factors, _ in _terms(value) for atom in factors)


def _atom_non_negative(atom: Atom) -> bool:
    if atom.kind == "max":
        return non_negative(atom.left) or non_negative(atom.right)
    return atom.kind != "floordiv" or non_negative(atom.left)


def _atom_limits(atom: Atom) -> tuple[Size, Size]:
    if not atom.is_index:
        return from_atom(atom), from_atom(atom)
    if atom.kind in ("symbol", "mod"):
        return 0, atom.right - 1
    (low, high), (other_low, other_high) = limits(atom.left), limits(atom.right)
    if atom.kind == "max":
        return maximum(low, other_low), maximum(high, other_high)
    return low // atom.right, high // atom.right


@_cached
def _substitute(value: Expr, pairs: tuple[tuple[str, Size], ...]) -> Size:
    return evaluate(value, {name: symbol(name) for name in value.names} | dict(pairs), maximum)


@_cached
def _multiply(a: Expr, b: Size) -> Size:
    terms: Terms = {}
    for left, c in a.terms:
        for right, d in _terms(b):
            factors = tuple(sorted(left + right, key=lambda atom: atom.text))
            terms[factors] = terms.get(factors, 0) + c * d
    return _from_terms(terms)


@_cached
def _add(a: Expr, b: Size) -> Size:
    terms = dict(a.terms)
    for factors, coefficient in _terms(b):
        terms[factors] = terms.get(factors, 0) + coefficient
    return _join_digits(_from_terms(terms))


def _join_digits(value: Size) -> Size:
    """Undoes the splitting of an index: `n*(x floordiv n) + x mod n` is `x`."""
    digits = dict.fromkeys(a for factors, _ in _terms(value) for a in factors if a.kind != "symbol")
    for low in digits:
        if low.kind != "mod" or len(digits) < 2:
            continue
        quotient = low.left // low.right
        for high in digits:
            if from_atom(high) == quotient:
                joined = low.left
            elif high.kind == "mod" and high.left == quotient:
                joined = low.left % (low.right * high.right)
            else:
                continue
            weight = _divide(value, from_atom(low))[0]
            if _divide(value, from_atom(high))[0] == weight * low.right:
                rest = {f: c for f, c in _terms(value) if low not in f and high not in f}
                return _from_terms(rest) + weight * joined
    return value


def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Some `q` and `r` with `a = q*b + r`, where `q` takes the terms that `b` divides."""
    (lead, scale), *others = _terms(b)
    quotient: Terms = {}
    rest: Terms = {}
    for factors, coefficient in _terms(a):
        remaining = _without(factors, lead)
        if not factors and isinstance(b, int):
            quotient[()], rest[()] = divmod(coefficient, b)
        elif remaining is not None and coefficient % scale == 0:
            quotient[remaining] = coefficient // scale
        else:
            rest[factors] = coefficient
    q, r = _from_terms(quotient), _from_terms(rest)
    return (q, r - q * _from_terms(dict(others))) if others else (q, r)


def _without(factors: Monomial, removed: Monomial) -> Monomial | None:
    remaining = list(factors)
    for atom in removed:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


def _common_factors(a: Size, b: Size) -> list[Size]:
    """The divisors that `b` shares with some term of `a`, the largest first."""
    content = math.gcd(*(c for _, c in _terms(b)))
    found: dict[Size, tuple[int, int]] = {}
    for factors, coefficient in _terms(a):
        shared = tuple(dict.fromkeys(x for x in factors if all(x in f for f, _ in _terms(b))))
        scale = math.gcd(coefficient, content)
        if factors and (shared or scale > 1):
            found[_from_terms({shared: scale})] = (len(shared), scale)
    return sorted(found, key=found.__getitem__, reverse=True)


@_cached
def _divmod(a: Size, b: Size) -> tuple[Size, Size]:
    if b == 0:  # Only an empty tensor's index has this divisor, and it is never computed.
        return 0, 0
    quotient, rest = _divide(a, b)
    if rest == 0 or within(rest, b):
        return quotient, rest
    if rest == -1 or within(rest + b, b):
        return quotient - 1, rest + b
    for factor in _common_factors(rest, b):
        high, low = _divide(rest, factor)
        if low == 0 or within(low, factor):
            smaller = _divide(b, factor)[0]
            return quotient + high // smaller, factor * (high % smaller) + low
    inner = as_atom(rest)
    remainder = from_atom(Atom("mod", rest, b))
    if inner and inner.kind == "floordiv":
        return quotient + inner.left // (inner.right * b), remainder
    if inner and inner.kind == "mod":
        digits, left_over = _divide(inner.right, b)
        if left_over == 0:
            return quotient + inner.left // b % digits, inner.left % b
    return quotient + from_atom(Atom("floordiv", rest, b)), remainder

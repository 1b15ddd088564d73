"""Rolls up C++ statements that repeat with evenly spaced numbers, as a model's layers do."""

import re
from collections.abc import Sequence

_STRING_OR_NUMBER = re.compile(r'"(?:\\.|[^"\\])*"|\b(\d+)\b')
_WHOLE_ARGUMENT = re.compile(r"(?:(?<=, )|(?<=\w\())\((\d+ [-+] \d+\*i)\)(?=[,})])")
"""As in `f(a, (3 + 2*i))`, where the inner parentheses can go."""
_FEWEST_ROUNDS = 3
_LONGEST_BODY = 200


def rolled(statements: Sequence[str]) -> list[tuple[int, list[str]]]:
    """Groups of statements, each with how many times it runs. A loop counts with `i`."""
    # A statement is its form, which has a NUL in place of each number, and those numbers.
    forms = [_STRING_OR_NUMBER.sub(lambda m: "\0" if m[1] else m[0], s) for s in statements]
    numbers = [[int(n) for n in _STRING_OR_NUMBER.findall(s) if n] for s in statements]

    def steps(line: int, period: int) -> list[int]:
        return [b - a for a, b in zip(numbers[line], numbers[line + period])]

    def rounds(start: int, period: int) -> int:
        """How often the `period` lines from `start` on repeat, with the same steps each time."""
        line = start
        while line + period < len(forms) and forms[line] == forms[line + period]:
            if line >= start + period and steps(line, period) != steps(line - period, period):
                break
            line += 1
        count = (line - start) // period + 1
        return count if count >= _FEWEST_ROUNDS else 1

    def general(line: int, period: int) -> str:
        """The line as it is in round `i`."""
        pairs = zip(numbers[line], steps(line, period))
        texts = (f"({n} + {step}*i)".replace("+ -", "- ") if step else str(n) for n, step in pairs)
        text = re.sub("\0", lambda _: next(texts), forms[line])
        text = _WHOLE_ARGUMENT.sub(r"\1", text)
        return text.replace(", 0 + 1*i,", ", i,")

    groups, start = [], 0
    while start < len(forms):
        period = max(range(1, _LONGEST_BODY), key=lambda p: (rounds(start, p) - 1) * p)
        count = rounds(start, period)
        lines = range(start, start + period)
        groups.append((count, [general(n, period) if count > 1 else statements[n] for n in lines]))
        start += count * period
    return groups

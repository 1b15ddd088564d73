"""Draws the table of untuned models in docs/performance.md.

python -m benchmarks.chart > docs/speed.svg
"""

import math
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_LEFT, _TOP, _ROW, _PER_DOUBLING = 190, 50, 16, 100


def speed_ups() -> dict[str, float]:
    section = (
        PAGE.read_text("utf-8").partition("\n## Twelve other models\n")[2].partition("\n## ")[0]
    )
    rows = re.findall(r"(?m)^\| (\S+) \|.* (\d+\.\d+)× \|$", section)
    return dict(sorted(((name, float(ratio)) for name, ratio in rows), key=lambda row: -row[1]))


def chart() -> str:
    rows = speed_ups()
    bottom = _TOP + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 10}" '
        'font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-size="14">Speed-up over Inductor on an H100</text>',
    ]
    for doublings in range(5):
        x = _LEFT + doublings * _PER_DOUBLING
        parts.append(f'<path d="M{x} {_TOP - 4}V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{_TOP - 8}" text-anchor="middle">{2**doublings}×</text>')
    for number, (name, ratio) in enumerate(rows.items()):
        y, length = _TOP + number * _ROW, round(math.log2(ratio) * _PER_DOUBLING)
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 10}" text-anchor="end">{name}</text>',
            f'<path d="M{_LEFT} {y + 6}h{length}" stroke="#2b6cb0" stroke-width="11"/>',
            f'<text x="{_LEFT + max(length, 0) + 4}" y="{y + 10}">{ratio:.2f}×</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    print(chart(), end="")

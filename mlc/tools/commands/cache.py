"""`mlc cache`: shows or clears the disk cache. It needs no PyTorch."""

from argparse import Namespace
from collections import Counter

from mlc.runtime import caching


def main(flags: Namespace) -> None:
    if flags.clear:
        caching.trim(0, spared_seconds=0)
    entries = caching.entries()
    counts, sizes = Counter[str](), Counter[str]()
    for _, size, folder in entries:
        counts[folder.parent.name] += 1
        sizes[folder.parent.name] += size
    used = f"{sizes.total() / 2**20:.1f} of at most {caching.limit() >> 20} MB"
    print(f"{caching.root()}: {len(entries)} entries, {used}")
    for kind in sorted(counts):
        print(f"  {kind:10} {counts[kind]:6} entries {sizes[kind] / 2**20:8.1f} MB")

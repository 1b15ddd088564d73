"""Starts `mlc-opt`. On a small file, garbage collection during imports and at exit shows."""

import gc


def main() -> int:
    gc.disable()
    from mlc.tools import opt

    status = opt.main()
    gc.freeze()
    return status

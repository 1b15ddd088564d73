"""Rounding of plain integers. `expr` rounds sizes that may be symbolic."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()

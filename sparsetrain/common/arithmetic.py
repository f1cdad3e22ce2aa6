"""Integer arithmetic for tile and block counts."""


def ceil_div(size: int, divisor: int) -> int:
    """Return `size / divisor`, rounded up."""
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return ceil_div(size, multiple) * multiple

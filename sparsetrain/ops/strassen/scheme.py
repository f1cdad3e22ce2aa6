"""Which blocks each of Strassen's products sums, and which blocks of C = A Bᵀ it goes to."""

import functools
import itertools
from typing import NamedTuple

Term = tuple[int, int, int]
"""A block's row and column, and its sign. B's blocks are counted as it is held: [columns of C, depth]."""


class Product(NamedTuple):
    a: list[Term]
    b: list[Term]
    c: list[Term]


_ONE_LEVEL = [
    Product([(0, 0, 1), (1, 1, 1)], [(0, 0, 1), (1, 1, 1)], [(0, 0, 1), (1, 1, 1)]),
    Product([(1, 0, 1), (1, 1, 1)], [(0, 0, 1)], [(1, 0, 1), (1, 1, -1)]),
    Product([(0, 0, 1)], [(1, 0, 1), (1, 1, -1)], [(0, 1, 1), (1, 1, 1)]),
    Product([(1, 1, 1)], [(0, 1, 1), (0, 0, -1)], [(0, 0, 1), (1, 0, 1)]),
    Product([(0, 0, 1), (0, 1, 1)], [(1, 1, 1)], [(0, 0, -1), (0, 1, 1)]),
    Product([(1, 0, 1), (0, 0, -1)], [(0, 0, 1), (1, 0, 1)], [(1, 1, 1)]),
    Product([(0, 1, 1), (1, 1, -1)], [(0, 1, 1), (1, 1, 1)], [(0, 0, 1)]),
]


def _nested(outer: list[Term], inner: list[Term]) -> list[Term]:
    return [(2 * r + i, 2 * c + j, sign * other) for r, c, sign in outer for i, j, other in inner]


@functools.cache
def products(levels: int) -> list[Product]:
    """7 products of halves, or 49 of quarters."""
    if levels == 1:
        return _ONE_LEVEL
    return [
        Product(*map(_nested, *pair))
        for pair in itertools.product(products(levels - 1), _ONE_LEVEL)
    ]

"""Strassen on a GPU. Up to 16 bits it is fused; fp32 and fp64 products, which take far longer, are cuBLAS's."""

import functools
import itertools

import torch
from torch import Tensor

from sparsetrain.kernels import tiling
from sparsetrain.kernels.gram import strassen
from sparsetrain.kernels.gram.jobs import tile_order
from sparsetrain.kernels.gram.norms import row_norms
from sparsetrain.kernels.gram.strassen import FIRST, LAST, SUM_TILE, Operand, Result
from sparsetrain.kernels.tiling import TILE
from sparsetrain.ops.strassen.balance import Scales, balance, sum_dtype
from sparsetrain.ops.strassen.scheme import products

_COMBINED_WIDTH = 64


@functools.cache
def _table(levels: int, device: torch.device) -> Tensor:
    """Return [products + 1, 3, terms, 4], for A, B and C. The last row is empty."""
    scheme = products(levels)
    table = torch.zeros(len(scheme) + 1, 3, 2**levels, 4, dtype=torch.int32, device="cpu")
    for index, product in enumerate(scheme):
        for part, terms in enumerate(product):
            table[index, part, : len(terms), :3] = table.new_tensor(terms)
        for term, (i, j, _) in enumerate(product.c):
            reaching = [
                at for at, other in enumerate(scheme) if (i, j) in [block[:2] for block in other.c]
            ]
            table[index, 2, term, 3] = FIRST.value * (index == reaching[0]) + LAST.value * (
                index == reaching[-1]
            )
    return table.to(device)


@functools.cache
def _corners(rows: int, columns: int, width: int, lower: bool, device: torch.device) -> Tensor:
    return tile_order(rows, columns, TILE.value, width, lower).to(device, torch.int32)


def _operand(x: Tensor, scales: Scales, levels: int) -> Operand:
    block = (-(-size // (SUM_TILE.value << levels)) * SUM_TILE.value for size in x.shape)
    return Operand(x, scales.outer, scales.depth, *x.shape, *x.stride(), *block)


def multiply(a: Tensor, b: Tensor | None, out: Tensor, levels: int, add: bool) -> Scales:
    """As the reference does, for a contiguous `out`. A Aᵀ takes only a 16-bit A."""
    of_a, of_b = balance(a, b, row_norms)
    operands = left, right = (
        _operand(a, of_a, levels),
        _operand(a if b is None else b, of_b, levels),
    )
    dtype, table, tuning = sum_dtype(a.dtype), _table(levels, a.device), tiling.tuning(a.device)
    tiles, fused = (
        tuning.strassen if a.is_floating_point() else tuning.strassen_int8,
        dtype == torch.float16,
    )
    width, rows, columns = (
        tiles.width if fused else _COMBINED_WIDTH,
        left.block_outer,
        right.block_outer,
    )
    corners = _corners(rows, columns, width, b is None, a.device)
    wide = torch.promote_types(dtype, torch.float32) if a.is_floating_point() else torch.int32
    partial = a.new_empty(4**levels, len(corners), TILE.value, width, dtype=wide)
    result = Result(
        out,
        partial,
        of_a.unscale,
        of_b.unscale,
        len(out),
        out.shape[1],
        rows,
        columns,
        len(corners),
    )

    def new_sums() -> tuple[Tensor, Tensor]:
        return a.new_empty(rows, left.block_depth, dtype=dtype), a.new_empty(
            columns, left.block_depth, dtype=dtype
        )

    def form_sums(terms: Tensor) -> None:
        strassen.form_sums(left, terms[0], sums[0])
        strassen.form_sums(right, terms[1], sums[1])

    sums = new_sums()
    if not fused:
        for terms in table[:-1]:
            form_sums(terms)
            strassen.combine(sums[0] @ sums[1].T, result, terms[2], corners)
        return of_a
    form_sums(table[0])
    spare = new_sums()
    for terms, following in itertools.pairwise(table):
        strassen.fused_product(
            sums, result, terms[2], corners, operands, following, spare, b is None, add, tiles
        )
        sums, spare = spare, sums
    return of_a

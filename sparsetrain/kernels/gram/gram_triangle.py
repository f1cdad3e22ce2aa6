"""XᵀX from one triangle of tiles, each stored on both sides of the diagonal. Hopper runs csrc/gram_triangle.cu."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sparsetrain.kernels import cuda, tiling
from sparsetrain.kernels.gram.jobs import WHOLE, Jobs, launches, triangle_jobs

_WHOLE = tl.constexpr(WHOLE)
_CARRY_EVERY = 4096  # tokens of bf16
_SHORTEST_PIECE = 512
_PART = 32  # the side of the squares in which a split tile's pieces are summed
_HOPPER_TILE = 256
_HOPPER_SLOWER_DRIFT = (
    4  # its clusters keep in step for this many times as long as the programs here
)


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and right half. Registers stay where they are."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _join_halves(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(
        tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1])
    )


@triton.jit
def _unpack(carried: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (carried << 16).to(tl.float32, bitcast=True), (carried & -65536).to(
        tl.float32, bitcast=True
    )


@triton.jit
def _carry(total: tl.tensor, carried: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Move the upper 16 bits of each sum out of the accumulator, two to a register.

    Tensor cores cut off where they should round, so their error grows with what the accumulator holds.
    """
    left, right = halves(total)
    old_left, old_right = _unpack(carried)
    left, right = left + old_left, right + old_right
    # Infinity stays in the accumulator: taking it out would leave NaN.
    high_left = tl.where(tl.abs(left) < float("inf"), left, 0.0).to(tl.int32, bitcast=True)
    high_right = tl.where(tl.abs(right) < float("inf"), right, 0.0).to(tl.int32, bitcast=True)
    carried = (high_left >> 16) & 65535 | high_right & -65536
    new_left, new_right = _unpack(carried)
    return _join_halves(left - new_left, right - new_right), carried


@triton.jit
def put(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        values += tl.load(pointers, mask, 0)
    tl.store(pointers, values, mask)


@triton.jit
def _store_mirrored(
    tile: tl.tensor,
    lower: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    size: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    """What lies above the diagonal is left out, so both sides get the very same numbers."""
    if tile.shape[1] > 64:
        left, right = halves(tile)
        _store_mirrored(left, lower, out, row, column, size, ADD)
        _store_mirrored(right, lower, out, row, column + tile.shape[1] // 2, size, ADD)
    else:
        r, c = (
            (row + tl.arange(0, tile.shape[0]))[:, None],
            (column + tl.arange(0, tile.shape[1]))[None, :],
        )
        if lower is not None:
            tile += tl.load(lower + r.to(tl.int64) * (r + 1) // 2 + c, (r < size) & (c <= r), 0)
        below, above = out + r.to(tl.int64) * size + c, out + c.to(tl.int64) * size + r
        if column + tile.shape[1] <= row:  # masks that are plain along rows let the stores be wide
            put(below, tile, r < size, ADD)
            put(above, tile, r < size, ADD)
        else:
            put(below, tile, (r < size) & (c <= r), ADD)
            put(above, tile, (r < size) & (c < r), ADD)


@triton.jit
def _load(
    x: tl.tensor_descriptor, matrix: tl.tensor, k: tl.tensor, first: tl.tensor, BY_ROW: tl.constexpr
) -> tl.tensor:
    """Return [depth, features]."""
    if BY_ROW:
        return x.load([matrix, k, first]).reshape(x.block_shape[1], x.block_shape[2])
    else:
        return x.load([matrix, first, k]).reshape(x.block_shape[1], x.block_shape[2]).T


@triton.jit(do_not_specialize=["depth", "jobs"])
def gram_triangle_kernel(
    x_rows: tl.tensor_descriptor,
    x_columns: tl.tensor_descriptor,
    jobs: tl.tensor,
    out: tl.tensor,
    pieces: tl.tensor,
    rows: tl.tensor,
    lower: tl.tensor,
    size: tl.tensor,
    depth: tl.tensor,
    BY_ROW: tl.constexpr,
    ADD: tl.constexpr,
    CARRY: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    if rows is not None:
        depth = tl.load(rows)
    job, steps = jobs + tl.program_id(0) * 6, tl.cdiv(depth, BK).to(tl.int64)
    matrix, row, column = (
        tl.load(job),
        tl.multiple_of(tl.load(job + 1), BM),
        tl.multiple_of(tl.load(job + 2), BN),
    )
    first, end = (
        (steps * tl.load(job + 3) // _WHOLE).to(tl.int32),
        (steps * tl.load(job + 4) // _WHOLE).to(tl.int32),
    )
    total, carried = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN // 2), tl.int32)
    for step in range(first, end):
        k = step * BK
        total = tl.dot(
            _load(x_rows, matrix, k, row, BY_ROW).T,
            _load(x_columns, matrix, k, column, BY_ROW),
            total,
        )
        if (step - first) % CARRY == CARRY - 1:
            total, carried = _carry(total, carried)
    high_left, high_right = _unpack(carried)
    total += _join_halves(high_left, high_right)
    slot = tl.load(job + 5)
    if slot < 0:
        _store_mirrored(
            total, lower, out + matrix.to(tl.int64) * size * size, row, column, size, ADD
        )
    else:
        tl.store(
            pieces + slot * (BM * BN) + tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)[None, :],
            total,
        )


@triton.jit
def gram_pieces_kernel(
    split: tl.tensor,
    pieces: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    ADD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Sum a split tile's pieces in a fixed order, so that results repeat."""
    tile = split + tl.program_id(0) * 5
    down, across = tl.program_id(1) // (BN // PART) * PART, tl.program_id(1) % (BN // PART) * PART
    row, column = (
        tl.multiple_of(tl.load(tile + 1), BM) + down,
        tl.multiple_of(tl.load(tile + 2), BN) + across,
    )
    if column <= row:
        place = (
            pieces
            + (down + tl.arange(0, PART))[:, None] * BN
            + (across + tl.arange(0, PART))[None, :]
        )
        total = tl.zeros((PART, PART), tl.float32)
        for slot in range(tl.load(tile + 3), tl.load(tile + 4)):
            total += tl.load(place + slot * (BM * BN))
        _store_mirrored(
            total, None, out + tl.load(tile).to(tl.int64) * size * size, row, column, size, ADD
        )


def readable(x: Tensor) -> bool:
    """Whether the copy engine can read x [matrices, depth, size] where it lies: in lines that start on 16 bytes."""
    unit, line = sorted(x.stride()[1:])
    between = (line, x.stride(0)) if len(x) > 1 else (line,)
    return (
        unit == 1 and x.data_ptr() % 16 == 0 and all(step > 0 and step % 8 == 0 for step in between)
    )


def _carry_steps(x: Tensor, step: int) -> int:
    """Products of fp16 have more digits to lose."""
    return _CARRY_EVERY // step // (2 if x.dtype == torch.float16 else 1)


def _jobs(x: Tensor, height: int, width: int, workers: int, split: bool) -> Jobs:
    matrices, depth, size = x.shape
    shortest = triton.next_power_of_2(max(WHOLE * _SHORTEST_PIECE // depth, 16)) if split else WHOLE
    return triangle_jobs(matrices, size, height, width, workers, shortest, x.device)


def _sum_pieces(jobs: Jobs, pieces: Tensor, out: Tensor, add: bool) -> None:
    if jobs.slots:
        grid = len(jobs.split), pieces[0].numel() // _PART**2
        gram_pieces_kernel[grid](
            jobs.split, pieces, out, out.shape[1], add, *pieces.shape[1:], _PART
        )


def _on_hopper(x: Tensor, out: Tensor, add: bool) -> None:
    (_, depth, size), by_row, clusters = x.shape, x.stride(2) == 1, tiling.sm_count(x.device) // 2
    jobs, boxes = (
        _jobs(x, _HOPPER_TILE, _HOPPER_TILE, clusters, True),
        cuda.tensor_map(x if by_row else x.mT, 64),
    )
    pieces = out.new_empty(max(jobs.slots, 1), _HOPPER_TILE, _HOPPER_TILE)
    for part in launches(len(jobs.table) - jobs.slots, depth // _HOPPER_SLOWER_DRIFT, clusters):
        table = jobs.table[part]
        uneven = (
            part.stop is None and jobs.slots > clusters
        )  # the GPU then hands the jobs out, as clusters fall free
        blocks = 2 * (len(table) if uneven else min(len(table), clusters))
        cuda.launch(
            "gram_triangle",
            x,
            grid=blocks,
            shared_bytes=cuda.GEMM_SHARED_BYTES,
            defines={"BY_ROW": int(by_row), "ADD": int(add), "CARRY": _carry_steps(x, 64)},
            arguments={
                "x": boxes,
                "table": table,
                "out": out,
                "pieces": pieces,
                "jobs": len(table),
                "size": size,
                "depth": depth,
            },
        )
    _sum_pieces(jobs, pieces, out, add)


def gram_triangle(
    x: Tensor, out: Tensor, add: bool, rows: Tensor | None = None, lower: Tensor | None = None
) -> None:
    """Write or add xᵀx to the contiguous fp32 `out` [matrices, size, size], for a `readable` 16-bit x.

    `rows`, on the device, says how many of x's rows count. `lower`, a packed triangle, is added too.
    """
    if rows is None and cuda.is_hopper(x.device):
        return _on_hopper(x, out, add)
    (matrices, depth, size), by_row = x.shape, x.stride(2) == 1
    tiles, height = tiling.tuning(x.device).gram, tiling.TILE.value
    lines = x if by_row else x.mT
    strides = [
        lines.stride(0) if matrices > 1 else lines.stride(1) * lines.shape[1],
        lines.stride(1),
        1,
    ]
    blocks = (
        [1, tiles.depth, side] if by_row else [1, side, tiles.depth]
        for side in (height, tiles.width)
    )
    x_rows, x_columns = (
        TensorDescriptor(lines, list(lines.shape), strides, block) for block in blocks
    )
    workers = tiling.sm_count(x.device)
    jobs = _jobs(x, height, tiles.width, workers, split=rows is None)
    pieces = out.new_empty(max(jobs.slots, 1), height, tiles.width)
    for part in launches(len(jobs.table) - jobs.slots, depth if rows is None else 0, workers):
        table = jobs.table[part]
        gram_triangle_kernel[(len(table),)](
            x_rows, x_columns, table, out, pieces, rows, lower, size, depth, by_row, add, _carry_steps(x, tiles.depth),
            height, **tiles.options(),
        )  # fmt: skip
    _sum_pieces(jobs, pieces, out, add)

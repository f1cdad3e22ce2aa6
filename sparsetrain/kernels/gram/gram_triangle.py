"""The Gram matrix XᵀX (a SYRK), computed as one triangle of tiles that is mirrored as it is stored.

    x [matrices, tokens, features]   -->   out [matrices, features, features], in fp32 or x's dtype

K runs along the tokens. jobs.py lists the tiles, and splits K for those of the last wave. Hopper
computes the tiles with csrc/gram_triangle.cu, and other GPUs with `gram_triangle_kernel`. On both,
`gram_pieces_kernel` then adds up the partial sums of the split tiles.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels import cuda, tiling
from sparsetrain.kernels.block_loads import BlockSource, block_source, load_block
from sparsetrain.kernels.gram.jobs import K_SHARES, TriangleSchedule, launch_slices, triangle_jobs

_K_SHARES = tl.constexpr(K_SHARES)
_CARRY_TOKENS = 4096  # The bf16 tokens between two calls of `_carry_high_bits`.
_MIN_SPLIT_TOKENS = 512  # The fewest tokens that are worth a split-K job.
_REDUCE_BLOCK = 32  # The side of the square that one program of `gram_pieces_kernel` adds up.

# These must agree with gram_triangle.cu.
_HOPPER_TILE = 256
_HOPPER_TILE_K = 64
_HOPPER_BOX = 64
# Hopper's clusters stay in step along K for this many times as long as Triton's programs do.
_HOPPER_SLOWER_DRIFT = 4


@triton.jit
def split_halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the left and the right half of a 2-D tile, without moving any register."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _join_halves(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Undo `split_halves`."""
    stacked = tl.permute(tl.join(left, right), (0, 2, 1))
    return tl.reshape(stacked, (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _unpack_carried(carried: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the two floats whose upper 16 bits are the halves of each int32 in `carried`."""
    left = (carried << 16).to(tl.float32, bitcast=True)
    right = (carried & -65536).to(tl.float32, bitcast=True)
    return left, right


@triton.jit
def _carry_high_bits(acc: tl.tensor, carried: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Move the upper 16 bits of each sum from `acc` [M, N] into `carried` [M, N / 2].

    Tensor cores truncate where they should round, so their error grows with the magnitude of the
    accumulator. Each int32 of `carried` serves one sum of the left half and one of the right half.
    """
    left, right = split_halves(acc)
    old_left, old_right = _unpack_carried(carried)
    left += old_left
    right += old_right
    # Infinities stay in the accumulator, because subtracting one would leave NaN.
    left_bits = tl.where(tl.abs(left) < float("inf"), left, 0.0).to(tl.int32, bitcast=True)
    right_bits = tl.where(tl.abs(right) < float("inf"), right, 0.0).to(tl.int32, bitcast=True)
    carried = ((left_bits >> 16) & 65535) | (right_bits & -65536)
    new_left, new_right = _unpack_carried(carried)
    return _join_halves(left - new_left, right - new_right), carried


@triton.jit
def store_or_add(
    pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, ACCUMULATE: tl.constexpr
) -> None:
    """Store `values`, or with ACCUMULATE add them to what is there. The addition is not atomic."""
    if ACCUMULATE:
        values += tl.load(pointers, mask=mask, other=0)
    tl.store(pointers, values, mask=mask)


@triton.jit
def _store_mirrored(
    tile: tl.tensor,
    lower_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    features: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Store a tile below the diagonal, and its transpose above it.

    Elements of the tile that lie above the diagonal are dropped, so both sides get exactly the same
    numbers. The packed triangle at `lower_ptr`, unless that is None, is added first.
    """
    if tile.shape[1] > 64:
        # Store at most 64 columns at a time.
        left, right = split_halves(tile)
        _store_mirrored(left, lower_ptr, out_ptr, first_row, first_column, features, ACCUMULATE)
        middle = first_column + tile.shape[1] // 2
        _store_mirrored(right, lower_ptr, out_ptr, first_row, middle, features, ACCUMULATE)
    else:
        row = (first_row + tl.arange(0, tile.shape[0]))[:, None]
        column = (first_column + tl.arange(0, tile.shape[1]))[None, :]
        if lower_ptr is not None:
            packed = lower_ptr + row.to(tl.int64) * (row + 1) // 2 + column
            tile += tl.load(packed, mask=(row < features) & (column <= row), other=0)
        below = out_ptr + row.to(tl.int64) * features + column
        above = out_ptr + column.to(tl.int64) * features + row
        if first_column + tile.shape[1] <= first_row:
            # Away from the diagonal the mask is constant along a row, so the stores vectorize.
            store_or_add(below, tile, row < features, ACCUMULATE)
            store_or_add(above, tile, row < features, ACCUMULATE)
        else:
            store_or_add(below, tile, (row < features) & (column <= row), ACCUMULATE)
            store_or_add(above, tile, (row < features) & (column < row), ACCUMULATE)


@triton.jit(do_not_specialize=["tokens", "job_table_ptr"])
def gram_triangle_kernel(
    x_for_rows: tl.tensor_descriptor,  # a `block_source` of x: BLOCK_K tokens, BLOCK_M features
    x_for_columns: tl.tensor_descriptor,  # the same, with BLOCK_N features
    job_table_ptr: tl.tensor,  # [programs, 6]: rows of `TriangleSchedule.table`
    out_ptr: tl.tensor,  # [matrices, features, features]
    partial_sums_ptr: tl.tensor,  # [slots, BLOCK_M, BLOCK_N], fp32
    tokens_ptr: tl.tensor,  # [1], which replaces `tokens`, or None
    lower_ptr: tl.tensor,  # a packed lower triangle to add, or None
    addend_ptr: tl.tensor,  # in the shape of `out`, or None
    beta: tl.tensor,  # the factor of the addend
    features: tl.tensor,
    tokens: tl.tensor,
    ROW_MAJOR: tl.constexpr,  # whether x's features, and not its tokens, are contiguous
    ACCUMULATE: tl.constexpr,
    CARRY_STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Compute tiles of xᵀx. A program takes one job: BLOCK_M × BLOCK_N, over all or part of K."""
    # 1. Read the job, and turn its shares of K into steps.
    if tokens_ptr is not None:
        tokens = tl.load(tokens_ptr)
    job = job_table_ptr + tl.program_id(0) * 6
    all_steps = tl.cdiv(tokens, BLOCK_K).to(tl.int64)
    matrix = tl.load(job)
    first_row = tl.multiple_of(tl.load(job + 1), BLOCK_M)
    first_column = tl.multiple_of(tl.load(job + 2), BLOCK_N)
    first_step = (all_steps * tl.load(job + 3) // _K_SHARES).to(tl.int32)
    end_step = (all_steps * tl.load(job + 4) // _K_SHARES).to(tl.int32)

    # 2. Multiply, and keep the accumulators small by carrying every CARRY_STEPS steps.
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if addend_ptr is not None:
        row = (first_row + tl.arange(0, BLOCK_M))[:, None]
        column = (first_column + tl.arange(0, BLOCK_N))[None, :]
        pointers = addend_ptr + (matrix.to(tl.int64) * features + row) * features + column
        # Only the first of a tile's jobs takes the addend.
        rows = tl.where(tl.load(job + 3) == 0, features, 0)
        mask = (row < rows) & (column < features)
        acc = beta * tl.load(pointers, mask=mask, other=0).to(tl.float32)
    carried = tl.zeros((BLOCK_M, BLOCK_N // 2), tl.int32)
    # A branch inside one loop would not do: ptxas may predicate it, and issue it in every step.
    for run_start in range(first_step, end_step, CARRY_STEPS):
        for step in range(run_start, tl.minimum(run_start + CARRY_STEPS, end_step)):
            k = step * BLOCK_K
            if ROW_MAJOR:
                a = load_block(x_for_rows, matrix, k, first_row, BLOCK_K, BLOCK_M, True, TMA)
                b = load_block(x_for_columns, matrix, k, first_column, BLOCK_K, BLOCK_N, False, TMA)
            else:
                a = load_block(x_for_rows, matrix, first_row, k, BLOCK_M, BLOCK_K, False, TMA)
                b = load_block(x_for_columns, matrix, first_column, k, BLOCK_N, BLOCK_K, True, TMA)
            acc = tl.dot(a, b, acc)
        acc, carried = _carry_high_bits(acc, carried)
    carried_left, carried_right = _unpack_carried(carried)
    acc += _join_halves(carried_left, carried_right)

    # 3. Store the tile, or leave its partial sums for `gram_pieces_kernel`.
    slot = tl.load(job + 5)
    if slot < 0:
        matrix_ptr = out_ptr + matrix.to(tl.int64) * features * features
        _store_mirrored(acc, lower_ptr, matrix_ptr, first_row, first_column, features, ACCUMULATE)
    else:
        slot_ptr = partial_sums_ptr + slot * (BLOCK_M * BLOCK_N)
        row_ptrs = slot_ptr + tl.arange(0, BLOCK_M)[:, None] * BLOCK_N
        tl.store(row_ptrs + tl.arange(0, BLOCK_N)[None, :], acc)


@triton.jit
def gram_pieces_kernel(
    split_tiles_ptr: tl.tensor,  # [split tiles, 5]: `TriangleSchedule.split_tiles`
    partial_sums_ptr: tl.tensor,  # [slots, BLOCK_M, BLOCK_N], fp32
    out_ptr: tl.tensor,  # [matrices, features, features]
    features: tl.tensor,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SQUARE: tl.constexpr,
) -> None:
    """Add up the split-K partial sums in a fixed order, so that the result is deterministic.

    Program (i, j) takes the j-th SQUARE × SQUARE part of split tile i, and stores it mirrored.
    """
    tile = split_tiles_ptr + tl.program_id(0) * 5
    row_in_tile = tl.program_id(1) // (BLOCK_N // SQUARE) * SQUARE
    column_in_tile = tl.program_id(1) % (BLOCK_N // SQUARE) * SQUARE
    first_row = tl.multiple_of(tl.load(tile + 1), BLOCK_M) + row_in_tile
    first_column = tl.multiple_of(tl.load(tile + 2), BLOCK_N) + column_in_tile
    if first_column <= first_row:  # A square above the diagonal has nothing to store.
        row_ptrs = partial_sums_ptr + (row_in_tile + tl.arange(0, SQUARE))[:, None] * BLOCK_N
        square_ptrs = row_ptrs + (column_in_tile + tl.arange(0, SQUARE))[None, :]
        total = tl.zeros((SQUARE, SQUARE), tl.float32)
        for slot in range(tl.load(tile + 3), tl.load(tile + 4)):
            total += tl.load(square_ptrs + slot * (BLOCK_M * BLOCK_N))
        matrix_ptr = out_ptr + tl.load(tile).to(tl.int64) * features * features
        _store_mirrored(total, None, matrix_ptr, first_row, first_column, features, ACCUMULATE)


def is_tma_readable(x: Tensor) -> bool:
    """Return whether TMA can read the bf16 or fp16 x [matrices, tokens, features] in place.

    Either its rows or its columns must be contiguous, and start at multiples of 16 bytes.
    """
    inner_stride, outer_stride = sorted(x.stride()[1:])
    strides = (outer_stride, x.stride(0)) if len(x) > 1 else (outer_stride,)
    return (
        inner_stride == 1
        and x.data_ptr() % 16 == 0
        and all(stride > 0 and stride % 8 == 0 for stride in strides)
    )


def _carry_steps(dtype: torch.dtype, block_k: int) -> int:
    """Return the steps along K between two carries."""
    steps = _CARRY_TOKENS // block_k
    # The products of fp16 numbers have more digits to lose.
    return steps // 2 if dtype == torch.float16 else steps


def _schedule(
    x: Tensor, height: int, width: int, workers: int, split_k: bool, split: int, below: bool
) -> TriangleSchedule:
    """Return the jobs for xᵀx, in tiles of height × width."""
    matrices, tokens, features = x.shape
    min_shares = K_SHARES
    if split_k:
        # Rounding to a power of two lets many lengths of K share one cached schedule.
        min_shares = triton.next_power_of_2(max(K_SHARES * _MIN_SPLIT_TOKENS // tokens, 16))
    return triangle_jobs(
        matrices, features, height, width, workers, min_shares, x.device, split, below
    )


def _reduce_split_tiles(
    schedule: TriangleSchedule, partial_sums: Tensor, out: Tensor, accumulate: bool
) -> None:
    if not schedule.slots:
        return
    _, height, width = partial_sums.shape
    grid = (len(schedule.split_tiles), height * width // _REDUCE_BLOCK**2)
    gram_pieces_kernel[grid](
        schedule.split_tiles,
        partial_sums,
        out,
        features=out.shape[1],
        ACCUMULATE=accumulate,
        BLOCK_M=height,
        BLOCK_N=width,
        SQUARE=_REDUCE_BLOCK,
    )


def _launch_hopper(
    x: Tensor, out: Tensor, accumulate: bool, split: int, below: bool, beta: float
) -> None:
    _, tokens, features = x.shape
    row_major = x.stride(2) == 1
    clusters = tiling.sm_count(x.device) // 2
    schedule = _schedule(
        x, _HOPPER_TILE, _HOPPER_TILE, clusters, split_k=True, split=split, below=below
    )
    x_map = cuda.tensor_map(x if row_major else x.mT, _HOPPER_BOX)
    partial_sums = out.new_empty(
        max(schedule.slots, 1), _HOPPER_TILE, _HOPPER_TILE, dtype=torch.float32
    )

    whole_tiles = len(schedule.table) - schedule.slots
    for job_slice in launch_slices(whole_tiles, tokens // _HOPPER_SLOWER_DRIFT, clusters):
        job_table = schedule.table[job_slice]
        # The last launch has the split-K jobs, which differ in length. If they outnumber the
        # clusters, each job gets a cluster of its own, and the GPU starts them as SMs fall free.
        uneven = job_slice.stop is None and schedule.slots > clusters
        launched_clusters = len(job_table) if uneven else min(len(job_table), clusters)
        cuda.launch(
            "gram_triangle",
            x,
            grid=2 * launched_clusters,
            shared_bytes=cuda.GEMM_SHARED_BYTES,
            defines={
                "ROW_MAJOR": int(row_major),
                "ACCUMULATE": int(accumulate),
                "ROUNDED": int(out.dtype == x.dtype),
                "CARRY_STEPS": _carry_steps(x.dtype, _HOPPER_TILE_K),
            },
            arguments={
                "x": x_map,
                "job_table": job_table,
                "out": out,
                "partial_sums": partial_sums,
                "addend": x if beta else None,
                "beta_bits": int(np.float32(beta).view(np.int32)),
                "jobs": len(job_table),
                "features": features,
                "tokens": tokens,
            },
        )
    _reduce_split_tiles(schedule, partial_sums, out, accumulate)


def _launch_triton(
    x: Tensor,
    out: Tensor,
    accumulate: bool,
    rows: Tensor | None,
    lower: Tensor | None,
    split: int,
    below: bool,
    beta: float,
) -> None:
    _, tokens, features = x.shape
    row_major = x.stride(2) == 1
    block_m = tiling.TILE.value
    tuning = tiling.tuning(x.device)
    block_n, block_k, num_warps, num_stages = tuning.gram

    def source(block_features: int) -> BlockSource:
        if row_major:
            return block_source(x, block_k, block_features, tuning.tma)
        return block_source(x.mT, block_features, block_k, tuning.tma)

    x_for_columns = source(block_n)
    # The kind that is no descriptor may hold a padded copy of x, and serves narrower blocks too.
    x_for_rows = source(block_m) if tuning.tma else x_for_columns

    # If only the device knows the length of K, then K is not split, and is taken to be short.
    workers = tiling.sm_count(x.device)
    schedule = _schedule(
        x, block_m, block_n, workers, split_k=rows is None, split=split, below=below
    )
    partial_sums = out.new_empty(max(schedule.slots, 1), block_m, block_n, dtype=torch.float32)
    whole_tiles = len(schedule.table) - schedule.slots
    for job_slice in launch_slices(whole_tiles, tokens if rows is None else 0, workers):
        job_table = schedule.table[job_slice]
        gram_triangle_kernel[(len(job_table),)](
            x_for_rows,
            x_for_columns,
            job_table,
            out,
            partial_sums,
            tokens_ptr=rows,
            lower_ptr=lower,
            addend_ptr=x if beta else None,
            beta=beta,
            features=features,
            tokens=tokens,
            ROW_MAJOR=row_major,
            ACCUMULATE=accumulate,
            CARRY_STEPS=_carry_steps(x.dtype, block_k),
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            TMA=tuning.tma,
            num_warps=num_warps,
            num_stages=num_stages,
        )
    _reduce_split_tiles(schedule, partial_sums, out, accumulate)


def gram_triangle(
    x: Tensor,
    out: Tensor,
    add: bool,
    rows: Tensor | None = None,
    lower: Tensor | None = None,
    split: int = 0,
    below: bool = False,
    beta: float = 0.0,
) -> None:
    """Write xᵀx to `out`, or add it.

    Args:
        x: [matrices, tokens, features], in bf16 or fp16. It must pass `is_tma_readable`.
        out: [matrices, features, features], contiguous, in fp32 or x's dtype.
        add: Whether to add to what `out` holds, which must then be fp32.
        rows: [1], on the device: how many of x's tokens count. They are read in whole steps along
            K, so zeros must follow the last one. Only the Triton kernel supports this.
        lower: [features (features + 1) / 2], fp32: a lower triangle, packed row by row, which is
            added to the result. It may be given only together with `rows`.
        split: A multiple of 256. The entries that pair a feature before it with one from it on are
            left untouched.
        below: Whether to compute just those entries instead.
        beta: The multiple of x itself that is added to the result. Unless it is zero, x must be
            symmetric and contiguous, and `out` must have x's dtype.
    """
    assert not beta or (x.is_contiguous() and (x.shape, x.dtype) == (out.shape, out.dtype))
    if rows is None and cuda.is_hopper(x.device):
        _launch_hopper(x, out, add, split, below, beta)
    else:
        _launch_triton(x, out, add, rows, lower, split, below, beta)

"""The sparse FFN's SDDMM and its two SpMMs, which run on tensor cores over gathered rows.

    union_sample   SDDMM  x Wᵀ at each token tile's union of neurons     u and dh
    union_rows     SpMM   h W over each token tile's union of neurons    y and dx
    union_columns  SpMM   hᵀ x over each neuron group's union of tokens  the weight gradients

The SpMMs first expand their sparse operand from buckets to dense blocks. `unions.py` describes
unions and buckets.
"""

import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels import tiling
from sparsetrain.kernels.ffn.unions import BucketLists, UnionIndex, expand_buckets
from sparsetrain.kernels.tiling import GROUP, TILE, GemmConfig


@triton.jit
def _load_bounded(
    ptrs: tl.tensor, index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Load with zeros where `index` reaches SIZE. No mask is needed if BLOCK divides SIZE."""
    return tl.load(ptrs) if SIZE % BLOCK == 0 else tl.load(ptrs, index < SIZE, other=0)


@triton.jit
def _either_matrix(
    is_first: tl.tensor, first_ptr: tl.tensor, second_ptr: tl.tensor, feature: tl.tensor
) -> tl.tensor:
    """Return pointers to these features in row 0 of the first matrix, or else of the second.

    `second_ptr` may be None. The features are added before the choice, because Triton 3.9 forgets
    the alignment of a choice between two plain pointers, and then moves 2 bytes at a time.
    """
    ptrs = first_ptr + feature[None, :]
    if second_ptr is not None:
        ptrs = tl.where(is_first, ptrs, second_ptr + feature[None, :])
    return ptrs


@triton.jit(do_not_specialize=["tokens"])
def union_sample_kernel(
    x_ptr: tl.tensor,  # [tokens, HIDDEN]
    weight_ptr: tl.tensor,  # [neurons, HIDDEN]
    bias_ptr: tl.tensor,  # [neurons], or None
    indices_ptr: tl.tensor,  # [token tiles, CAPACITY]: each tile's union of neurons
    lengths_ptr: tl.tensor,  # [token tiles]
    out_ptr: tl.tensor,  # [padded tokens, CAPACITY]
    last_tiles_ptr: tl.tensor,  # [1]: how many token tiles at the end to compute, or None for all
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    CAPACITY: tl.constexpr,
    PROGRAMS_PER_TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """SDDMM: compute out[token, position] = x[token] · weight[neuron] + bias[neuron].

    The neuron is the one at `position` in the union of the token's tile. PROGRAMS_PER_TILE programs
    share a token tile, and take BLOCK_N positions of its union in turn. The accumulator is the
    transposed tile [BLOCK_N, TILE], so the gathered weight rows are the left operand.
    """
    tile = (tl.program_id(0) // PROGRAMS_PER_TILE).to(tl.int64)
    length = tl.load(lengths_ptr + tile)
    if last_tiles_ptr is not None:
        is_skipped = tile + tl.load(last_tiles_ptr) < tl.cdiv(tokens, TILE)
        length = tl.where(is_skipped, 0, length)
    row = tl.arange(0, TILE)
    k = tl.arange(0, BLOCK_K)
    # Padding tokens read the last token again, so the loads need no mask for them.
    x_ptrs = x_ptr + tl.minimum(tile * TILE + row, tokens - 1)[None, :] * HIDDEN + k[:, None]

    first_position = tl.program_id(0) % PROGRAMS_PER_TILE * BLOCK_N
    for start in range(first_position, length, PROGRAMS_PER_TILE * BLOCK_N):
        flat_position = tile * CAPACITY + start + tl.arange(0, BLOCK_N)
        neuron = tl.load(indices_ptr + flat_position)
        weight_ptrs = weight_ptr + neuron.to(tl.int64)[:, None] * HIDDEN + k[None, :]
        acc = tl.zeros((BLOCK_N, TILE), tl.float32)
        for k_start in range(0, HIDDEN, BLOCK_K):
            weight = _load_bounded(weight_ptrs + k_start, k_start + k[None, :], HIDDEN, BLOCK_K)
            x = _load_bounded(x_ptrs + k_start, k_start + k[:, None], HIDDEN, BLOCK_K)
            acc = tl.dot(weight, x, acc)
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + neuron).to(tl.float32)[:, None]
        out_row_ptrs = out_ptr + (tile * TILE + row[None, :]) * CAPACITY
        tl.store(out_row_ptrs + start + tl.arange(0, BLOCK_N)[:, None], acc)


def union_sample(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    unions: UnionIndex,
    last_tiles: Tensor | None = None,
) -> Tensor:
    """Return x weightᵀ + bias at the unions, as [padded tokens, position in the tile's union].

    Args:
        x: [tokens, hidden], contiguous.
        weight: [neurons, hidden], contiguous.
        bias: [neurons].
        unions: The token tiles' unions.
        last_tiles: [1], on the device. If given, only that many token tiles at the end are
            computed.
    """
    tokens, hidden = x.shape
    token_tiles, capacity = unions.indices.shape
    out = x.new_empty(token_tiles * TILE.value, capacity)
    tuning = tiling.tuning(x.device)
    config = tuning.sample
    programs_per_tile = min(tuning.sample_programs_per_tile, capacity // config.block_n)
    union_sample_kernel[(token_tiles * programs_per_tile,)](
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        indices_ptr=unions.indices,
        lengths_ptr=unions.lengths,
        out_ptr=out,
        last_tiles_ptr=last_tiles,
        tokens=tokens,
        HIDDEN=hidden,
        CAPACITY=capacity,
        PROGRAMS_PER_TILE=programs_per_tile,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return out


@triton.jit
def _gathered_gemm(
    a_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    k_size: tl.tensor,
    b_ptr: tl.tensor,
    second_b_ptr: tl.tensor,
    feature: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    A_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return Σₖ a[k, :]ᵀ b[indices[k], feature], as [BLOCK_M, BLOCK_N].

    This is the main loop of both SpMMs. `a` is one tile's expanded buckets, [k_size, BLOCK_M] with
    rows A_STRIDE apart, and `b` is the dense [rows, HIDDEN] matrix whose rows are gathered. The
    last step may run past `k_size`, where `a` is zero and the indices are padded.

    Unless `second_b_ptr` is None, each index serves two k: the even one gathers from `b`, and the
    odd one from the second matrix.
    """
    K_PER_INDEX: tl.constexpr = 1 if second_b_ptr is None else 2
    k = tl.arange(0, BLOCK_K)
    first_row_ptrs = _either_matrix(k[:, None] % 2 == 0, b_ptr, second_b_ptr, feature)
    a_ptrs = a_ptr + (k[None, :] * A_STRIDE + tl.arange(0, BLOCK_M)[:, None])
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(k_size, BLOCK_K)):
        index_ptrs = indices_ptr + step * (BLOCK_K // K_PER_INDEX) + k // K_PER_INDEX
        b_row = tl.load(index_ptrs).to(tl.int64)
        b_ptrs = first_row_ptrs + b_row[:, None] * HIDDEN
        b = _load_bounded(b_ptrs, feature[None, :], HIDDEN, BLOCK_N)
        acc = tl.dot(tl.load(a_ptrs), b, acc)
        a_ptrs += BLOCK_K * A_STRIDE
    return acc


def _spmm_block_n(config: GemmConfig, hidden: int) -> int:
    """Return the width of an SpMM's output tile, which is narrowed for a small hidden size."""
    return min(config.block_n, max(32, triton.next_power_of_2(hidden)))


@triton.jit(do_not_specialize=["tokens"])
def union_rows_kernel(
    expanded_ptr: tl.tensor,  # [token tiles, CAPACITY, 1 or 2, TILE]: the expanded buckets
    indices_ptr: tl.tensor,  # [token tiles, CAPACITY]: each tile's union of neurons
    lengths_ptr: tl.tensor,  # [token tiles]
    weight_ptr: tl.tensor,  # [neurons, HIDDEN]
    second_weight_ptr: tl.tensor,  # [neurons, HIDDEN] for the entries' second values, or None
    bias_ptr: tl.tensor,  # [HIDDEN], or None
    out_ptr: tl.tensor,  # [tokens, HIDDEN]
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """SpMM: compute out = h weight + bias, or out = h₁ weight + h₂ second_weight.

    A program owns a [TILE tokens, BLOCK_N features] tile of the output, and reduces over its token
    tile's union. Two SpMMs share one accumulator by interleaving along K: even k belong to the
    first weight, and odd k to the second.
    """
    TILES_N: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    VALUES: tl.constexpr = 1 if second_weight_ptr is None else 2
    tile = (tl.program_id(0) // TILES_N).to(tl.int64)
    feature = tl.program_id(0) % TILES_N * BLOCK_N + tl.arange(0, BLOCK_N)

    acc = _gathered_gemm(
        a_ptr=expanded_ptr + tile * CAPACITY * VALUES * TILE,
        k_size=tl.load(lengths_ptr + tile) * VALUES,
        indices_ptr=indices_ptr + tile * CAPACITY,
        b_ptr=weight_ptr,
        second_b_ptr=second_weight_ptr,
        feature=feature,
        HIDDEN=HIDDEN,
        BLOCK_M=TILE,
        A_STRIDE=TILE,
        BLOCK_N=BLOCK_N,
        BLOCK_K=BLOCK_K,
    )
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + feature, feature < HIDDEN, other=0).to(tl.float32)[None, :]
    token = (tile * TILE + tl.arange(0, TILE))[:, None]
    out_ptrs = out_ptr + token * HIDDEN + feature[None, :]
    tl.store(out_ptrs, acc, (token < tokens) & (feature[None, :] < HIDDEN))


def union_rows(
    buckets: BucketLists,
    unions: UnionIndex,
    weights: list[Tensor],
    bias: Tensor | None,
    tokens: int,
) -> Tensor:
    """Return Σᵢ hᵢ weights[i] + bias, as [tokens, hidden].

    Args:
        buckets: The token tiles' buckets, whose entries have one value hᵢ for each weight.
        unions: The token tiles' unions.
        weights: One or two contiguous matrices [neurons, hidden].
        bias: [hidden].
        tokens: The number of tokens, without padding.
    """
    hidden = weights[0].shape[1]
    token_tiles, capacity = unions.indices.shape
    out = weights[0].new_empty(tokens, hidden)
    expanded = expand_buckets(buckets, unions, len(weights), out.dtype)
    config = tiling.tuning(out.device).rows
    block_n = _spmm_block_n(config, hidden)
    union_rows_kernel[(token_tiles * ceil_div(hidden, block_n),)](
        expanded_ptr=expanded,
        indices_ptr=unions.indices,
        lengths_ptr=unions.lengths,
        weight_ptr=weights[0],
        second_weight_ptr=weights[1] if len(weights) == 2 else None,
        bias_ptr=bias,
        out_ptr=out,
        tokens=tokens,
        HIDDEN=hidden,
        CAPACITY=capacity,
        BLOCK_N=block_n,
        BLOCK_K=config.block_k,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return out


@triton.jit
def union_columns_kernel(
    expanded_ptr: tl.tensor,  # [groups, capacity, EXPANDED_STRIDE]: the expanded buckets
    indices_ptr: tl.tensor,  # [groups, capacity]: each group's union of tokens
    lengths_ptr: tl.tensor,  # [groups]
    neuron_order_ptr: tl.tensor,  # [NEURONS]: the neurons of the groups, GROUP for each
    x_ptr: tl.tensor,  # [tokens, HIDDEN]
    out_ptr: tl.tensor,  # [NEURONS, HIDDEN]
    second_out_ptr: tl.tensor,  # [NEURONS, HIDDEN] for the entries' second values, or None
    capacity: tl.tensor,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    EXPANDED_STRIDE: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """SpMM: compute out = hᵀ x for one or two sparse h. With ADD, the result is added to `out`.

    A program owns a [GROUP neurons, BLOCK_N features] tile of each output, and reduces over its
    neuron group's union of tokens. The tiles of two outputs are stacked in one accumulator, so they
    share their loads of x. The groups that fire most take longest, and are launched first.
    """
    TILES_N: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    VALUES: tl.constexpr = 1 if second_out_ptr is None else 2
    group = tl.program_id(0) // TILES_N
    feature = tl.program_id(0) % TILES_N * BLOCK_N + tl.arange(0, BLOCK_N)
    group_start = group.to(tl.int64) * capacity
    length = tl.load(lengths_ptr + group)

    acc = _gathered_gemm(
        a_ptr=expanded_ptr + group_start * EXPANDED_STRIDE,
        k_size=length,
        indices_ptr=indices_ptr + group_start,
        b_ptr=x_ptr,
        second_b_ptr=None,
        feature=feature,
        HIDDEN=HIDDEN,
        BLOCK_M=GROUP * VALUES,
        A_STRIDE=EXPANDED_STRIDE,
        BLOCK_N=BLOCK_N,
        BLOCK_K=BLOCK_K,
    )

    # Scatter the accumulator's rows from the sorted order back to their neurons.
    row = tl.arange(0, GROUP * VALUES)[:, None]
    sorted_index = group * GROUP + row % GROUP
    neuron = tl.load(neuron_order_ptr + sorted_index, sorted_index < NEURONS, other=0)
    neuron = neuron.to(tl.int64)
    out_ptrs = _either_matrix(row < GROUP, out_ptr, second_out_ptr, feature) + neuron * HIDDEN
    mask = (sorted_index < NEURONS) & (feature[None, :] < HIDDEN)
    if ADD:
        acc += tl.load(out_ptrs, mask)
    tl.store(out_ptrs, acc, mask)


def _launch_union_columns(
    expanded: Tensor,
    unions: UnionIndex,
    neuron_order: Tensor,
    x: Tensor,
    outs: list[Tensor],
    add: bool,
) -> None:
    """Launch `union_columns_kernel` for one or two outputs that multiply the same x."""
    hidden = x.shape[1]
    groups, capacity = unions.indices.shape
    tuning = tiling.tuning(x.device)
    is_paired = len(outs) == 2
    config = tuning.paired_columns if is_paired else tuning.columns
    block_n = _spmm_block_n(config, hidden)
    union_columns_kernel[(groups * ceil_div(hidden, block_n),)](
        expanded_ptr=expanded,
        indices_ptr=unions.indices,
        lengths_ptr=unions.lengths,
        neuron_order_ptr=neuron_order,
        x_ptr=x,
        out_ptr=outs[0],
        second_out_ptr=outs[1] if is_paired else None,
        capacity=capacity,
        HIDDEN=hidden,
        NEURONS=len(neuron_order),
        EXPANDED_STRIDE=expanded.stride(1),
        ADD=add,
        BLOCK_N=block_n,
        BLOCK_K=config.block_k,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )


def union_columns(
    buckets: BucketLists,
    unions: UnionIndex,
    neuron_order: Tensor,
    x: Tensor,
    dy: Tensor,
    outs: list[Tensor],
    add: bool,
) -> None:
    """Write the weight gradients dgᵀ x, duᵀ x (if the FFN is gated) and hᵀ dy to `outs`.

    Args:
        buckets: The neuron groups' buckets, whose entries are (dg, du, h) or (dg, h).
        unions: The neuron groups' unions.
        neuron_order: [neurons]: the neurons of the groups.
        x: [tokens, hidden], contiguous.
        dy: [tokens, hidden], contiguous.
        outs: A contiguous matrix [neurons, hidden] for each value of an entry.
        add: Whether to add to the outputs of x. The last output is always overwritten.
    """
    expanded = expand_buckets(buckets, unions, len(outs), x.dtype)
    _launch_union_columns(expanded, unions, neuron_order, x, outs[:-1], add=add)
    expanded_h = expanded[:, :, -GROUP.value :]
    _launch_union_columns(expanded_h, unions, neuron_order, dy, outs[-1:], add=False)

"""Launch the GEMMs of the sparse FFN on Hopper.

    twell_gate                  The dense gate GEMM, packed as TwELL     csrc/twell_gate.cu
    union_sample                The SDDMM over the token tiles' unions   csrc/union_sample.cu
    union_rows, union_columns   The SpMMs over buckets of entries        csrc/union_products.cu

Every input matrix is contiguous and bf16 or fp16, and each of its rows starts at a multiple of 16
bytes. csrc/layouts.cuh defines the terms, and hopper_indices.py builds the unions and buckets.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.formats.twell import TILE
from sparsetrain.kernels import cuda
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.kernels.ffn.hopper_indices import (
    HopperTwell,
    HopperUnions,
    HopperWorkspace,
    empty_twell,
)
from sparsetrain.kernels.tiling import sm_count

_TILE_N = 2 * TILE  # The width of an output tile, as in tiles.cuh.
# The first neuron groups have such long unions that all their jobs must start ahead of the others.
_HEAVY_GROUPS = 8
# The gate's clusters have fixed shares of its jobs. If a collective holds some SMs, a grid that
# just fills the GPU therefore takes two rounds. With several ranks, the grid is this many times as
# large, and the GPU hands the smaller shares to whichever SMs are free.
_GATE_WAVES_ON_SEVERAL_RANKS = 4


def _fp32_bias(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float()


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _as_pairs(fp8: Fp8Operands, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """View x and the weight as 16-bit matrices of half the width, as the kernels load them."""
    return fp8.x.view(dtype), fp8.weight.view(dtype)


def _scale_arguments(fp8: Fp8Operands | None) -> dict[str, Tensor | None]:
    if fp8 is None:
        return {"x_scale": None, "weight_scale": None}
    return {"x_scale": fp8.x_scale, "weight_scale": fp8.weight_scale}


def twell_gate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    firing: Tensor,
    token_mask: Tensor | None,
    fp8: Fp8Operands | None = None,
) -> HopperTwell:
    """Return relu(x weightᵀ + bias), packed as TwELL, and count how often each neuron fired.

    Args:
        x: [tokens, hidden].
        weight: [neurons, hidden].
        bias: [neurons], or None.
        firing: [neurons], int32, to which the counts are added.
        token_mask: [tokens], bool: the tokens that count in `firing`, or None for all.
        fp8: What to multiply in place of x and `weight`, or None.
    """
    if fp8 is not None:
        x, weight = _as_pairs(fp8, x.dtype)
    tokens, hidden = x.shape
    neurons = len(weight)
    twell = empty_twell(x, neurons)
    jobs = ceil_div(tokens, 2 * TILE) * ceil_div(neurons, _TILE_N)
    waves = _GATE_WAVES_ON_SEVERAL_RANKS if _has_other_ranks() else 1
    clusters = min(jobs, waves * (sm_count(x.device) // 2))
    cuda.launch(
        "twell_gate",
        x,
        grid=2 * clusters,
        shared_bytes=cuda.GEMM_SHARED_BYTES,
        arguments={
            "x": cuda.tensor_map(x, TILE),
            "weight": cuda.tensor_map(weight, TILE),
            "bias": _fp32_bias(bias),
            "words": twell.words,
            "counts": twell.counts,
            "firing": firing,
            "token_mask": token_mask,
            "tokens": tokens,
            "hidden": hidden,
            "neurons": neurons,
            **_scale_arguments(fp8),
        },
        defines=None if fp8 is None else {"FP8": 1},
    )
    return twell


def union_sample(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    unions: HopperUnions,
    workspace: HopperWorkspace,
    only_recomputed: bool = False,
    fp8: Fp8Operands | None = None,
) -> Tensor:
    """Return x weightᵀ + bias at the neurons of each token tile's union (an SDDMM).

    Args:
        x: [tokens, hidden].
        weight: [neurons, hidden].
        bias: [neurons], or None.
        unions: The token tiles' unions.
        workspace: The job lists and counters of this call.
        only_recomputed: Whether to compute only the tiles that forward had no room to save.
        fp8: What to multiply in place of x and `weight`, or None.

    Returns:
        [sorted rows, capacity], where a column is a position in the union of the row's tile. What
        lies past the end of a union, or in a skipped tile, is undefined.
    """
    if fp8 is not None:
        x, weight = _as_pairs(fp8, x.dtype)
    tokens, hidden = x.shape
    tiles, capacity = unions.indices.shape
    out = x.new_empty(tiles * TILE, capacity)
    cuda.launch(
        "union_sample",
        x,
        grid=sm_count(x.device),
        shared_bytes=cuda.GEMM_SHARED_BYTES,
        arguments={
            "x": x,
            "weight": weight,
            "bias": _fp32_bias(bias),
            "token_order": unions.order,
            "union_indices": unions.indices,
            "union_lengths": unions.lengths,
            "spans": workspace.spans,
            "counters": workspace.counters,
            "out": out,
            "span_list": int(only_recomputed),  # A `SpanList` of layouts.cuh.
            "tokens": tokens,
            "hidden": hidden,
            "capacity": capacity,
            **_scale_arguments(fp8),
        },
        defines=None if fp8 is None else {"FP8": 1},
    )
    return out


def _launch_spmm(
    entries: Tensor,
    unions: HopperUnions,
    dense_operands: list[Tensor],
    outs: list[Tensor],
    *,
    by_columns: bool,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> None:
    """Launch union_products.cu, for `union_rows` or for `union_columns`."""
    tiles, capacity = unions.indices.shape
    rows, hidden = outs[0].shape
    jobs = tiles * ceil_div(hidden, _TILE_N)
    if by_columns:
        jobs *= 2  # The gradient of down has jobs of its own.
        matrices = len(outs) - 1
        heavy_tiles = min(tiles, _HEAVY_GROUPS)
    else:
        matrices = len(dense_operands)
        heavy_tiles = tiles
    dense = dense_operands[0]
    out, second_out, third_out = [*outs, None, None][:3]
    cuda.launch(
        "union_products",
        dense,
        grid=min(jobs, sm_count(dense.device)),
        shared_bytes=cuda.GEMM_SHARED_BYTES,
        defines={
            "BY_COLUMNS": int(by_columns),
            "MATRICES": matrices,
            "FP32_OUT": int(outs[0].dtype == torch.float32),
            "ACCUMULATE": int(accumulate),
        },
        arguments={
            "entries": entries,
            "bucket_sizes": unions.bucket_sizes,
            "union_indices": unions.indices,
            "union_lengths": unions.lengths,
            "row_order": unions.order,
            "dense": dense,
            "second_dense": dense_operands[-1],
            "bias": _fp32_bias(bias),
            "out": out,
            "second_out": second_out,
            "third_out": third_out,
            "tiles": tiles,
            "capacity": capacity,
            "hidden": hidden,
            "rows": rows,
            "heavy_tiles": heavy_tiles,
        },
    )


def union_rows(
    entries: Tensor, unions: HopperUnions, weights: list[Tensor], bias: Tensor | None
) -> Tensor:
    """Return Σᵢ Aᵢ weights[i] + bias as [tokens, hidden], which is y or dx (an SpMM).

    Args:
        entries: The token tiles' buckets. Their i-th values are the sparse Aᵢ [tokens, neurons].
        unions: The token tiles' unions.
        weights: One or two matrices [neurons, hidden].
        bias: [hidden], or None.
    """
    out = weights[0].new_empty(len(unions.order), weights[0].shape[1])
    _launch_spmm(entries, unions, weights, [out], by_columns=False, bias=bias)
    return out


def union_columns(
    entries: Tensor,
    unions: HopperUnions,
    x: Tensor,
    dy: Tensor,
    outs: list[Tensor],
    accumulate: bool,
) -> None:
    """Write the weight gradients dgᵀ x, duᵀ x and hᵀ dy into `outs` (SpMMs).

    Args:
        entries: The neuron groups' buckets, whose values are dg, du and h.
        unions: The neuron groups' unions.
        x: [tokens, hidden].
        dy: [tokens, hidden].
        outs: The gradients, each [neurons, hidden], all in x's dtype or all in fp32. An FFN that is
            not gated has no du, and so only two.
        accumulate: Whether to add to what the fp32 `outs` hold. The last is always overwritten.
    """
    _launch_spmm(entries, unions, [x, dy], outs, by_columns=True, accumulate=accumulate)

"""Launch the CUDA kernels for 4-bit weights that are stored by column, on any GPU from Ampere on.

csrc/int4_gemv.cu multiplies one token and skips its small inputs. csrc/int4_gemm.cu multiplies more
tokens, or expands the weight. Their headers describe the kernels.

`GEMV` and `GEMM` hold all that can be tuned, and are read at each launch. Their values were
the fastest on an H100 for a 13B's layers. tests/kernels/tune_int4.py times others.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.formats.int4_columns import STRIP_ROWS, Int4Columns
from sparsetrain.kernels import cuda
from sparsetrain.kernels.tiling import sm_count

# These must agree with the CUDA sources.
_LINE_BYTES = STRIP_ROWS // 2
_SLICE = 16
_MAX_RANGE = 1024  # of int4_gemv.cu
_STEP = 128  # of int4_gemm.cu
_OUTPUTS_PER_ADD_BLOCK = 256 * 4  # ADD_THREADS of int4_gemm.cu, with four outputs each
_LINES_PER_EXPAND_BLOCK = 4 * 16  # EXPAND_WARPS × EXPAND_LINES


class Int4GemvConfig(NamedTuple):
    """How int4_gemv.cu is compiled and launched."""

    warps: int = 8
    stages: int = 3
    """The slices of 2 KiB that each warp has in flight, if shared memory has room."""
    min_range: int = 32
    """The fewest columns that are worth a warp, which is 16 or more."""
    prefetch_columns: int = 32
    """The columns that each warp prefetches into L2 before it has seen x.

    More gain 3% where one GEMV follows another, but lose as much inside a model.
    """


class Int4GemmConfig(NamedTuple):
    """How int4_gemm.cu is compiled and launched."""

    warps_k: int = 2
    """The warps along K: 1, 2 or 4. A block has four times as many."""
    narrow_warps_k: int = 1
    """The same for up to 16 tokens."""
    stages: int = 5
    """The steps of 16 KiB in shared memory, if it has room."""
    max_token_octets: int = 8
    """The most tokens of one pass over the weight, over 8."""
    prefetch_steps: int = 2
    """The steps that each block prefetches into L2 while the previous kernel still runs."""


GEMV = Int4GemvConfig()
GEMM = Int4GemmConfig()


def _weight_arguments(weight: Int4Columns) -> dict[str, Tensor | int | None]:
    """Return the arguments that describe the weight to all three kernels."""
    return {
        "codes": weight.codes,
        "scales": weight.scales,
        "zero_points": None if weight.is_symmetric else weight.zero_points,
        "columns": weight.shape[1],
    }


def _weight_defines(weight: Int4Columns) -> dict[str, int]:
    return {"GROUP": weight.group_size, "ZERO_POINTS": int(not weight.is_symmetric)}


def _group_bytes(weight: Int4Columns) -> int:
    """Return the size of one strip's scales and zero points for one group."""
    return 2 * STRIP_ROWS + (0 if weight.is_symmetric else _LINE_BYTES)


def _fit_stages(
    stages: int, stage_bytes: int, other_bytes: int, device: torch.device
) -> tuple[int, int]:
    """Return how many of the stages fit in a block's shared memory, and the bytes to ask for."""
    limit = cuda.shared_limit(device)
    stages = min(stages, (limit - other_bytes) // stage_bytes)
    return stages, cuda.exclusive_shared_bytes(other_bytes + stages * stage_bytes, limit)


def gemv(
    x: Tensor,
    weight: Int4Columns,
    bias: Tensor | None,
    threshold_bits: int | None,
    input_counts: Tensor | None,
) -> Tensor:
    """Return x weightᵀ + bias as [1, rows], without reading the columns of zero inputs.

    x, the weight and the bias are all bf16 or all fp16, and contiguous. None is empty.

    Args:
        x: [1, columns].
        weight: [rows, columns].
        bias: [rows], or None.
        threshold_bits: The bits of the largest |x| that counts as zero. None is like 0, but says
            that few inputs will be zero. With 0 most are expected to be, and nothing is prefetched.
        input_counts: [2], int64, or None. The kernel adds the number of inputs that pass to the
            first element, and the number of all inputs to the second.
    """
    config = GEMV
    rows, columns = weight.shape
    strips = len(weight.codes)
    stage_bytes = config.warps * (_SLICE * _LINE_BYTES + _group_bytes(weight))
    list_bytes = config.warps * 4 * _MAX_RANGE
    stages, shared_bytes = _fit_stages(config.stages, stage_bytes, list_bytes, x.device)
    defines = _weight_defines(weight) | {"WARPS": config.warps, "STAGES": stages}

    # Only a layer whose ranges would be too long takes more blocks than there are SMs.
    warps_per_strip = min(sm_count(x.device) * config.warps // strips, columns // config.min_range)
    warps_per_strip = max(warps_per_strip, ceil_div(columns, _MAX_RANGE))
    blocks = ceil_div(strips * warps_per_strip, config.warps)
    prefetch_columns = 0 if threshold_bits == 0 else config.prefetch_columns

    # A block writes its partial sums for a strip into the slot block + strip.
    partial_sums = x.new_empty(blocks + strips - 1, STRIP_ROWS, dtype=torch.float32)
    y = x.new_empty(1, rows)
    cuda.launch(
        "int4_gemv",
        x,
        grid=blocks,
        shared_bytes=shared_bytes,
        defines=defines,
        pdl=True,
        arguments={
            "x": x,
            **_weight_arguments(weight),
            "partial_sums": partial_sums,
            "input_counts": input_counts,
            "threshold_bits": threshold_bits or 0,
            "strips": strips,
            "warps_per_strip": warps_per_strip,
            "prefetch_columns": prefetch_columns,
        },
    )
    cuda.launch(
        "int4_gemv.add_slots",
        x,
        grid=strips,
        defines=defines,
        pdl=True,
        arguments={
            "partial_sums": partial_sums,
            "bias": bias,
            "y": y,
            "rows": rows,
            "warps_per_strip": warps_per_strip,
        },
    )
    return y


def _gemm_defines(weight: Int4Columns, tokens: int) -> tuple[dict[str, int], int]:
    """Return the macros of int4_gemm.cu for so many tokens, and a block's shared memory."""
    config = GEMM
    token_octets = min(1 << (ceil_div(tokens, 8) - 1).bit_length(), config.max_token_octets)
    span = next(span for span in (128, 64, 32) if weight.group_size % span == 0)
    stage_bytes = _STEP * (_LINE_BYTES + 2 * 8 * token_octets)
    stage_bytes += _STEP // span * _group_bytes(weight)
    warps_k = config.narrow_warps_k if tokens <= 16 else config.warps_k
    scratch_bytes = (warps_k - 1) * 8 * STRIP_ROWS * 4
    stages, shared_bytes = _fit_stages(config.stages, stage_bytes, scratch_bytes, weight.device)
    defines = {
        "WARPS_K": warps_k,
        "STAGES": stages,
        "TOKEN_OCTETS": token_octets,
        "PREFETCH_STEPS": config.prefetch_steps,
    }
    return _weight_defines(weight) | defines, shared_bytes


def gemm(x: Tensor, weight: Int4Columns, bias: Tensor | None) -> Tensor:
    """Return x weightᵀ + bias for x [tokens, columns]. The operands are as for `gemv`."""
    tokens = len(x)
    rows, columns = weight.shape
    if x.data_ptr() % 16:  # The kernel copies x 16 bytes at a time.
        x = x.clone()
    defines, shared_bytes = _gemm_defines(weight, tokens)
    pass_tokens = 8 * defines["TOKEN_OCTETS"]
    jobs = len(weight.codes) * ceil_div(tokens, pass_tokens)
    blocks = min(sm_count(x.device), jobs * ceil_div(columns, _STEP))

    # A block writes its partial sums for a job into the slot block + job.
    partial_sums = x.new_empty(blocks + jobs - 1, pass_tokens, STRIP_ROWS, dtype=torch.float32)
    y = x.new_empty(tokens, round_up(rows, 4))  # The kernel writes four outputs at a time.
    cuda.launch(
        "int4_gemm",
        x,
        grid=blocks,
        shared_bytes=shared_bytes,
        defines=defines,
        pdl=True,
        arguments={
            "x": x,
            **_weight_arguments(weight),
            "partial_sums": partial_sums,
            "tokens": tokens,
            "rows": rows,
        },
    )
    cuda.launch(
        "int4_gemm.add_slots",
        x,
        grid=ceil_div(y.numel(), _OUTPUTS_PER_ADD_BLOCK),
        defines=defines,
        pdl=True,
        arguments={
            "partial_sums": partial_sums,
            "bias": bias,
            "y": y,
            "tokens": tokens,
            "rows": rows,
            "columns": columns,
            "blocks": blocks,
        },
    )
    return y if rows % 4 == 0 else y[:, :rows].contiguous()


def expand(weight: Int4Columns) -> Tensor:
    """Return `weight.to_dense()`, laid out column by column."""
    rows, columns = weight.shape
    strips = len(weight.codes)
    dense = weight.scales.new_empty(columns, strips * STRIP_ROWS)
    cuda.launch(
        "int4_gemm.int4_expand",
        dense,
        grid=ceil_div(strips * columns, _LINES_PER_EXPAND_BLOCK),
        defines=_gemm_defines(weight, tokens=1)[0],
        arguments={**_weight_arguments(weight), "dense": dense, "strips": strips},
    )
    return dense.as_strided((rows, columns), (1, strips * STRIP_ROWS))

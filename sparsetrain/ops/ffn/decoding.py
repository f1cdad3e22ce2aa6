"""The block when only y is wanted: by the number of tokens, it reads the fired rows, unions of them, or everything."""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.atlas.ffn import LEAST_UNION_WORK
from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.ops.dtypes import compute_dtype
from sparsetrain.ops.ffn import function
from sparsetrain.ops.ffn.block import Block, as_block, check_arguments
from sparsetrain.ops.operators import operator

FIRED_ROWS, UNIONS, DENSE = "fired rows", "unions", "dense"

_FEW = 16  # as many as the kernels take
_MOST_GATHERED = (
    0.25  # of the rows: a CPU copies those it gathers, which soon costs more than reading them all
)


def lay_out_by_neuron(down: Tensor) -> None:
    """Store the parameter `down` [hidden, neurons] transposed. Its shape and values stay."""
    with torch.inference_mode(down.is_inference()):  # the new storage must be of the same kind
        down.data = down.data.T.contiguous().T


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return devices.kernel_unsupported_reason(device, dtype) is None


def _choose(tokens: int, down: Tensor, sparse: bool) -> str:
    """Fired rows cost about what dense does even if all fire. Unions cost far more, so the block must be `sparse`."""
    if 0 < tokens <= _FEW:
        return FIRED_ROWS
    large = tokens * down.numel() >= LEAST_UNION_WORK
    return UNIONS if sparse and large and _has_kernels(down.device, compute_dtype(down)) else DENSE


def describe_decoding(tokens: int, down: Tensor, sparse: bool) -> str:
    """What `decoding_ffn` runs."""
    choice = _choose(tokens, down, sparse)
    if choice != FIRED_ROWS:
        return choice
    if _has_kernels(down.device, compute_dtype(down)):
        return f"{choice} (Triton)"
    return f"{choice} (torch)" if down.is_cpu else DENSE


def _dense(x: Tensor, block: Block) -> Tensor:
    hidden = F.linear(x, block.gate, block.gate_bias).relu()
    if block.up is not None:
        hidden = hidden * F.linear(x, block.up, block.up_bias)
    return F.linear(hidden, block.down, block.down_bias)


def _fired_rows_in_torch(x: Tensor, block: Block) -> Tensor:
    hidden = F.linear(x, block.gate, block.gate_bias).relu_()
    fired = hidden.any(0).nonzero()[:, 0]
    rows = fired if len(fired) <= _MOST_GATHERED * len(block.gate) else slice(None)
    hidden = hidden[:, rows]
    if block.up is not None:
        hidden = hidden * F.linear(
            x, block.up[rows], None if block.up_bias is None else block.up_bias[rows]
        )
    return F.linear(hidden, block.down.T[rows].T, block.down_bias)


def _fired_rows_in_kernels(x: Tensor, block: Block) -> Tensor:
    from sparsetrain.kernels.decode.few_hidden import few_hidden
    from sparsetrain.kernels.decode.skip_columns import skip_columns

    down = block.down.T.contiguous()
    hidden, used = few_hidden(
        x.contiguous(), block.gate, block.up, block.gate_bias, block.up_bias, down
    )
    return skip_columns(hidden, used, down, block.down_bias, len(x))


@operator("fired_rows_ffn", lambda x, parameters: x.new_empty(x.shape))
def _fired_rows(x: Tensor, parameters: list[Tensor | None]) -> Tensor:
    block = function.contiguous_block(
        [None if tensor is None else tensor.to(x.dtype) for tensor in parameters]
    )
    with devices.device_guard(x.device):
        if (obstacle := devices.kernel_unsupported_reason(x.device, x.dtype)) is None:
            return _fired_rows_in_kernels(x, block)
        if x.is_cpu:
            return _fired_rows_in_torch(x, block)
        warnings.warn(
            f"Sparse blocks decode with dense products: {obstacle}.", FallbackWarning, stacklevel=1
        )
        return _dense(x, block)


def decoding_ffn(x: Tensor, given: list[Any], sparse: bool) -> Tensor:
    """The y of `sparse_ffn`, whose parameters are `given` in their order. Call it with gradients turned off."""
    check_arguments(x, given, None)
    block, tokens = as_block(given), math.prod(x.shape[:-1])
    choice = _choose(tokens, block.down, sparse)
    if choice == DENSE:
        return _dense(x, block)
    if choice == UNIONS:
        gate, up, down, gate_bias, up_bias, down_bias = given
        return function.sparse_ffn(
            x, gate, up, down, gate_bias=gate_bias, up_bias=up_bias, down_bias=down_bias
        ).y
    return _fired_rows(x.reshape(tokens, x.shape[-1]).to(compute_dtype(x)), list(block)).view(
        x.shape
    )

"""The GPTQ solver (Frantar et al., arXiv 2210.17323) for one weight matrix.

It rounds the columns one after another, each after the errors of those already rounded have been
fed back into it. `compress/reconstruction.py` derives that feedback, and carries it between blocks
of columns. Within a block, the loop runs in `kernels/gptq_columns.py` or in the PyTorch reference.
A weight that is zero stays zero, so a pruned model keeps its pattern.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.compress.quantization.grid import QuantizationGrid, QuantizationScheme
from sparsetrain.compress.reconstruction import (
    COLUMNS_PER_BLOCK,
    HessianFactor,
    sweep_column_blocks,
)


class GptqColumns(NamedTuple):
    """The contiguous tensors of the column loop.

    The weight matrix is transposed, so that each of its columns is a row here, and those rows are
    in the factor's order.
    """

    weights: Tensor
    """[inputs, outputs], in fp32."""
    targets: Tensor
    """[inputs, outputs]: a column's weights plus its feedback, or once rounded its error."""
    codes: Tensor
    """[inputs, outputs], in int8: the result."""
    scales: Tensor
    """[groups, outputs], in fp32."""
    zero_points: Tensor
    """[groups, outputs], in fp32."""
    groups: Tensor
    """[inputs]: the group that each input belongs to."""
    feedback: Tensor
    """[inputs, inputs]: the `feedback` of the `HessianFactor`."""


def _round_columns_reference(
    columns: GptqColumns, start: int, end: int, min_code: int, max_code: int
) -> None:
    """Round the columns from `end` − 1 down to `start`, in PyTorch, as the kernel does."""
    targets = columns.targets
    groups = columns.groups[start:end].tolist()
    for k in reversed(range(start, end)):
        scale = columns.scales[groups[k - start]]
        zero_point = columns.zero_points[groups[k - start]]
        # The later rows of `targets` in this block hold their columns' errors by now.
        target = torch.addmv(targets[k], targets[k + 1 : end].T, columns.feedback[k, k + 1 : end])
        target.masked_fill_(columns.weights[k] == 0, 0)
        code = target.div_(scale).round_().add_(zero_point).clamp_(min_code, max_code)
        columns.codes[k] = code
        # The error is weight − (code − zero point) × scale.
        torch.addcmul(columns.weights[k], code.sub_(zero_point), scale, value=-1, out=targets[k])


def _choose_backend(device: torch.device) -> Callable[[GptqColumns, int, int, int, int], None]:
    """Return the function that rounds a block of columns on `device`."""
    unsupported_reason = devices.triton_unsupported_reason(device)
    if not unsupported_reason:
        from sparsetrain.kernels.gptq_columns import gptq_columns

        def round_by_kernel(
            columns: GptqColumns, start: int, end: int, low: int, high: int
        ) -> None:
            gptq_columns(**columns._asdict(), first=start, end=end, low=low, high=high)

        return round_by_kernel
    if device.type != "cpu":
        warnings.warn(
            f"GPTQ rounds its columns with the slow PyTorch reference: {unsupported_reason}.",
            FallbackWarning,
            stacklevel=3,
        )
    return _round_columns_reference


def solve(
    weight: Tensor,
    grid: QuantizationGrid,
    factor: HessianFactor,
    scheme: QuantizationScheme,
    offsets: Tensor | None = None,
) -> Tensor:
    """Quantize `weight` [outputs, inputs] to `grid`, and return its int8 codes.

    `offsets` are those of a `DriftCorrection`.
    """
    round_columns = _choose_backend(weight.device)
    in_features = weight.shape[1]
    group_size = in_features // grid.scales.shape[1]
    weights = weight.T.contiguous()[factor.order].float()
    columns = GptqColumns(
        weights=weights,
        targets=weights.clone() if offsets is None else (weights + offsets).contiguous(),
        codes=torch.empty_like(weights, dtype=torch.int8),
        scales=grid.scales.T.float().contiguous(),
        zero_points=grid.zero_points.T.float().contiguous(),
        groups=factor.order // group_size,
        feedback=factor.feedback,
    )
    min_code, max_code = scheme.code_range

    def round_block(start: int, end: int) -> None:
        round_columns(columns, start, end, min_code, max_code)

    boundaries = [*range(0, in_features, COLUMNS_PER_BLOCK), in_features]
    with devices.device_guard(weight.device):
        sweep_column_blocks(columns.targets, factor.feedback, boundaries, round_block)
    return columns.codes[factor.order.argsort()].T.contiguous()

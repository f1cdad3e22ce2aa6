"""Layers for decoding under an activation threshold."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.compat import torch_internals
from sparsetrain.formats import RlcCsc
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops.dtypes import accumulator_dtype
from sparsetrain.ops.packed import chosen_path
from sparsetrain.ops.spmspv import Weight, host_threshold, tallied_spmspv
from sparsetrain.ops.thresholds import count_into, rounded_down


class ColumnLinear(nn.Linear):
    """Its dense weight lies by column, so that `Thresholded` can leave columns unread."""

    def describe(self, tokens: int) -> str:
        """What multiplies so many tokens, under a threshold."""
        skips = chosen_path(self.weight, tokens) == "sparse"
        return (
            "spmspv on dense columns"
            if skips
            else "dense: it has too many tokens to skip, or no kernel"
        )

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.weight.detach().cpu().contiguous()


class Thresholded(nn.Module):
    """Stands in for a layer in a decoding step. `tally` counts the inputs that pass, and all of them."""

    def __init__(
        self, layer: Any, threshold: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.layer, self.outputs = layer, getattr(layer, "out_features", None) or layer.nf
        self.tally = torch.zeros(2, dtype=torch.long, device=device)
        self._fused = self._columns() is not None and not torch_internals.has_forward_hooks(layer)
        if self._fused:
            self._threshold = host_threshold(threshold)
        else:
            wide = accumulator_dtype(dtype)
            self._threshold = torch.tensor(
                [rounded_down(threshold, wide)], dtype=wide, device=device
            )

    def _columns(self) -> Weight | None:
        if isinstance(self.layer, PackedLinear):
            return self.layer.packed if isinstance(self.layer.packed, RlcCsc) else None
        return self.layer.weight if isinstance(self.layer, ColumnLinear) else None

    @property
    def weight(self) -> Any:
        """For a parent that reads it."""
        return self.layer.weight

    @property
    def bias(self) -> Any:
        return self.layer.bias

    def forward(self, input: Tensor) -> Tensor:
        if self._fused and (columns := self._columns()) is not None:
            return tallied_spmspv(input, columns, self._threshold, self.layer.bias, self.tally)
        x = input.masked_fill(input.abs() <= self._threshold, 0)
        count_into(self.tally, x)
        return self.layer(x)

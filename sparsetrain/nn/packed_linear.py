"""Linear layers for decoding, which hold their weight in one of the `WEIGHT_FORMATS`.

`PackedLinear` and `ColumnMajorLinear` replace a model's layers for good, and compute what those
did. `ThresholdedLinear` wraps a layer during decode steps only, and skips its small inputs.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparsetrain.compat import torch_internals
from sparsetrain.formats.packed import PackedWeight
from sparsetrain.ops.derivatives import in_transform
from sparsetrain.ops.dtypes import accumulator_dtype, is_plain_tensor
from sparsetrain.ops.packed import WeightFormat
from sparsetrain.ops.spmspv import COLUMN_MAJOR
from sparsetrain.ops.thresholds import add_input_counts, host_threshold, round_threshold_down
from sparsetrain.ops.weight_formats import choose_path, expand_weight, format_of

_FALLBACK_DESCRIPTIONS = {"expand": "expanded for cuBLAS", "torch": "unpacked in plain torch"}
_ZERO_THRESHOLD = host_threshold(0.0)


def _is_plain_inference() -> bool:
    """Return whether no tracing, autograd, transform or autocast needs a format's own op."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.jit.is_tracing()
        or torch_internals.in_dispatch_mode()
        or in_transform()
        or torch_internals.is_any_autocast_enabled()
    )


class PackedLinear(nn.Module):
    """A linear layer whose weight stays packed, in any format. It has no `weight` attribute.

    Its state dict is that of `nn.Linear`, with the weight expanded on the CPU. It cannot load one.

    Args:
        weight: [outputs, inputs].
        bias: [outputs].
    """

    has_sparse_inputs = False
    """Whether most inputs are zero, as after a ReLU. Their columns are then not even prefetched."""

    def __init__(self, weight: PackedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.bias = bias
        self._set_weight(weight)

    def _set_weight(self, weight: PackedWeight) -> None:
        # The tensors are not buffers, because `torch.compile` specializes on the lengths of those,
        # and each layer would then need a graph of its own.
        self.packed = weight
        for tensor in weight._ragged_tensors():
            torch_internals.mark_length_unknown(tensor)

    @property
    def weight_format(self) -> WeightFormat:
        return format_of(self.packed)

    def forward(self, input: Tensor) -> Tensor:
        weight_format = self.weight_format
        if _is_plain_inference() and is_plain_tensor(input) and input.shape[:-1].numel() > 1:
            return weight_format.eager_linear(input, self.packed, self.bias)
        skipping_linear = weight_format.thresholded_linear
        if self.has_sparse_inputs and skipping_linear is not None:
            return skipping_linear(input, self.packed, _ZERO_THRESHOLD, self.bias, None)
        return weight_format.linear(input, self.packed, self.bias)

    def describe(self, tokens: int) -> str:
        """Return the name of what computes the layer for this many tokens."""
        path = choose_path(self.packed, tokens)
        return _FALLBACK_DESCRIPTIONS.get(path, self.weight_format.kernel_description)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make `to`, `cuda`, `half` and the like reach the packed weight."""
        weight = self.packed._map_tensors(fn)
        if weight.dtype != self.packed.dtype and self.weight_format.repack_on_cast:
            # A cast misses the values that a format holds as raw bits, such as a residual.
            weight = self.weight_format.pack(fn(expand_weight(self.packed)))
        self._set_weight(weight)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[f"{prefix}weight"] = expand_weight(self.packed).contiguous().cpu()
        super()._save_to_state_dict(destination, prefix, keep_vars)


class ColumnMajorLinear(nn.Linear):
    """An `nn.Linear` with a column-major weight, so that a `ThresholdedLinear` can skip columns."""

    weight_format = COLUMN_MAJOR

    @property
    def packed(self) -> Tensor:
        """The weight as `weight_format` takes it."""
        return self.weight

    def describe(self, tokens: int) -> str:
        """Return the name of what computes the layer for this many tokens, under a threshold."""
        if self.weight_format.choose_path(self.weight, tokens) == "sparse":
            return self.weight_format.kernel_description
        return "dense: it has too many tokens to skip, or no kernel"

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # safetensors saves only row-major tensors.
        destination[f"{prefix}weight"] = self.weight.detach().cpu().contiguous()


class ThresholdedLinear(nn.Module):
    """Wraps any linear layer, and treats its inputs with |x| <= threshold as zero.

    If the layer's format has a `thresholded_linear`, that one kernel applies the threshold and
    skips the columns. Any other layer is called on a masked input.

    Attributes:
        counts: [2], int64: how many inputs have passed the threshold, and how many there were.
    """

    def __init__(
        self, layer: Any, threshold: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.layer = layer
        self.out_features = getattr(layer, "out_features", None) or layer.nf  # `nf` in a Conv1D
        self.counts = torch.zeros(2, dtype=torch.long, device=device)

        # The fused kernel bypasses the layer's `forward`, so it would not run the layer's hooks.
        self._fused = (
            isinstance(layer, PackedLinear | ColumnMajorLinear)
            and layer.weight_format.thresholded_linear is not None
            and not torch_internals.has_forward_hooks(layer)
        )
        # The threshold is a tensor either way, so that layers can share one compiled graph.
        self._host_threshold = host_threshold(threshold)
        compare_dtype = accumulator_dtype(dtype)
        rounded = round_threshold_down(threshold, compare_dtype)
        self._threshold = torch.tensor([rounded], dtype=compare_dtype, device=device)

    @property
    def weight(self) -> Any:
        """The layer's weight, for a parent module that reads it."""
        return self.layer.weight

    @property
    def bias(self) -> Any:
        """The layer's bias, for a parent module that reads it."""
        return self.layer.bias

    def forward(self, input: Tensor) -> Tensor:
        layer = self.layer
        is_one_token = input.shape[:-1].numel() == 1
        if self._fused and (is_one_token or not layer.weight_format.thresholds_one_token_only):
            return layer.weight_format.thresholded_linear(
                input, layer.packed, self._host_threshold, layer.bias, self.counts
            )
        masked = input.masked_fill(input.abs() <= self._threshold, 0)
        add_input_counts(self.counts, masked)
        return layer(masked)

"""A Linear layer that keeps its pruned weight packed."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from sparsetrain.compat import torch_internals
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.ops.packed import chosen_path, expanded
from sparsetrain.ops.spmm import spmm
from sparsetrain.ops.spmspv import host_threshold, tallied_spmspv

_SLOWER_PATHS = {"expand": "expanded for cuBLAS", "torch": "unpacked in plain torch"}
_NO_THRESHOLD = host_threshold(0.0)


class PackedLinear(nn.Module):
    """Its state dict is that of `nn.Linear`, with the weight written out on the host. It loads none."""

    def __init__(self, weight: ThreeLayer | RlcCsc, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = (
            bias
            if bias is None or isinstance(bias, nn.Parameter)
            else nn.Parameter(bias, requires_grad=False)
        )
        self._keep(weight)

    def _keep(self, weight: ThreeLayer | RlcCsc) -> None:
        """Not in buffers, whose lengths `torch.compile` would fix, so that each layer needed a graph of its own."""
        self.packed = weight
        ragged = (
            (weight._values, weight._runs)
            if isinstance(weight, RlcCsc)
            else (weight._distances, weight._residual)
        )
        for tensor in ragged:
            torch_internals.mark_length_unknown(tensor)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(self.packed, ThreeLayer):
            return spmm(input, self.packed, self.bias)
        return tallied_spmspv(input, self.packed, _NO_THRESHOLD, self.bias, None)

    def describe(self, tokens: int) -> str:
        """What multiplies so many tokens."""
        kernel = (
            "spmm on sparse tensor cores"
            if isinstance(self.packed, ThreeLayer)
            else "spmspv on RLC-CSC"
        )
        return _SLOWER_PATHS.get(chosen_path(self.packed, tokens), kernel)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The residual holds its values as bits, so a change of type packs anew."""
        old = self.packed
        new = old._of([fn(tensor) for tensor in old._tensors()], *old.shape)
        self._keep(new if new.dtype == old.dtype else old.from_dense(fn(expanded(old))))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + "weight"] = expanded(self.packed).contiguous().cpu()
        super()._save_to_state_dict(destination, prefix, keep_vars)

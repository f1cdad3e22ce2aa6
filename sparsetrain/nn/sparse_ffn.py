"""A ReLU feed-forward block with a sparse and a dense path."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparsetrain.common.errors import UserError
from sparsetrain.nn.penalty import CarryPenalty
from sparsetrain.nn.shards import saving_by_reference
from sparsetrain.ops.ffn.block import FfnOutput
from sparsetrain.ops.ffn.decoding import (
    DENSE,
    UNIONS,
    decoding_ffn,
    describe_decoding,
    lay_out_by_neuron,
)
from sparsetrain.ops.ffn.dense import dense_ffn
from sparsetrain.ops.ffn.function import sparse_ffn


class _Together(torch.autograd.Function):
    """An identity that makes the dense path release its gradients at once and in the sparse path's order.

    ZeRO fills its buckets in the order in which gradients arrive, so ranks must agree on it whatever their paths.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs = tuple(None if tensor is None else tensor.view_as(tensor) for tensor in parameters)
        pairs = zip(outputs, parameters, strict=True)
        ctx.mark_non_differentiable(
            *[out for out, tensor in pairs if tensor is not None and not tensor.requires_grad]
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients


def _save_by_output(
    down: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object
) -> None:
    """safetensors takes only contiguous tensors."""
    if not isinstance(weight := state[f"{prefix}weight"], nn.Parameter):
        state[f"{prefix}weight"] = weight.contiguous()


class SparseFFN(nn.Module):
    """y = down(relu(gate(x)) ⊙ up(x)), or down(relu(up(x))) if not gated, under Llama's parameter names.

    A `SparsityController` adds the L1 term and moves `path` as the block thins out. Both paths
    compute the same function.

    Attributes:
        l1: The last call's mean over tokens of Σ|hidden|, without a gradient.
        firing: [intermediate_size]: on how many of the last call's tokens each neuron fired.
        tokens: How many tokens the last call counted.
    """

    _silu_share, _blended = 0.0, False  # compiled code reads only the second, which changes once
    _on_change: Callable[[float], None] | None = None
    _decoding = False

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        gated: bool = True,
        bias: bool = False,
        path: str = "sparse",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.intermediate_size, self.path = hidden_size, intermediate_size, path
        self.gate_proj = (
            nn.Linear(hidden_size, intermediate_size, bias, device, dtype) if gated else None
        )
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)
        self._place_state()

    @property
    def path(self) -> str:
        """`"sparse"` or `"dense"`. Change it between steps only."""
        return self._path

    @path.setter
    def path(self, path: str) -> None:
        if path not in ("sparse", "dense"):
            raise UserError(
                f"A block's path is 'sparse' or 'dense', not {path!r}. A SparsityController does 'auto'."
            )
        if path == "sparse" and self._blended:
            raise UserError(
                "A block has no zeros to skip until its change from SiLU to ReLU is over."
            )
        self._path = path

    @property
    def silu_share(self) -> float:
        """The activation is this much SiLU, and the rest ReLU."""
        return self._silu_share

    def start_from_silu(self, on_change: Callable[[float], None] | None = None) -> None:
        """Compute the SiLU block, until a controller moves it to ReLU. `on_change` is told each new share."""
        self._on_change = on_change
        self._set_silu_share(1.0)

    def _set_silu_share(self, share: float) -> None:
        if share == self._silu_share:
            return
        self._silu_share, self._blended, self._path = share, share > 0, "dense"
        self._silu_weight.fill_(share)
        if self._on_change is not None:
            self._on_change(share)

    def prepare_for_decoding(self) -> None:
        """Store down by neuron, and from now on compute only y where gradients are off, leaving the statistics alone.

        Up to 16 tokens then read only the fired rows of up and down. More take dense products, or the union kernels
        if they are many thousands and `path` is `"sparse"`. Parameters keep their names, shapes and values.
        """
        down = self._layers()[2]
        lay_out_by_neuron(down.weight)
        if not self._decoding:
            down.register_state_dict_post_hook(_save_by_output)
        self._decoding = True

    def describe(self, tokens: int) -> str:
        """Name the kernel that a call on so many tokens takes, with gradients off."""
        if self._decoding and not self._blended:
            return describe_decoding(tokens, self._layers()[2].weight, self._path == "sparse")
        return UNIONS if self._path == "sparse" else DENSE

    def _layers(self) -> tuple[nn.Linear | None, nn.Linear, nn.Linear]:
        """Gate, up and down. A subclass may keep them under other names."""
        return self.gate_proj, self.up_proj, self.down_proj

    @property
    def _relu_proj(self) -> nn.Linear:
        """The layer that decides what fires."""
        gate, up, _ = self._layers()
        return up if gate is None else gate

    @torch.inference_mode(False)
    def _place_state(self) -> None:
        """Not buffers: those would be cast with the model, and broadcast by DDP."""
        device = self._relu_proj.weight.device
        self.l1 = torch.zeros((), dtype=torch.float32, device=device)
        self.firing = torch.zeros(self.intermediate_size, dtype=torch.int32, device=device)
        self.tokens = torch.zeros((), dtype=torch.int32, device=device)
        self._penalty_weight = torch.zeros_like(self.l1)
        self._silu_weight = torch.full_like(self.l1, self._silu_share)
        self._itemsize = torch.zeros_like(
            self.l1
        )  # a tensor: compiled checkpointing forbids setting attributes

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow_weights()
        return self

    def _follow_weights(self) -> None:
        if self.l1.device != self._relu_proj.weight.device:
            self._place_state()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Tokens where `mask` is zero count in neither the L1 term nor the statistics."""
        self._follow_weights()  # loaders assign weights without moving the module
        layers = self._layers()
        for layer in layers:
            if layer is not None and type(layer).forward is not nn.Linear.forward:
                raise UserError(
                    f"SparseFFN reads its layers' weights, and would skip {type(layer).__name__}.forward."
                )
        parameters = [getattr(layer, name, None) for name in ("weight", "bias") for layer in layers]
        if self._decoding and not self._blended and not torch.is_grad_enabled():
            return decoding_ffn(x, parameters, self._path == "sparse")
        with saving_by_reference(parameters):
            y, l1, firing = self._compute(x, parameters, mask)
        # Overwritten, never added to: activation checkpointing runs this twice.
        self.l1.copy_(l1.detach())
        self.firing.copy_(firing)
        self.tokens.fill_(x.numel() // x.shape[-1] if mask is None else mask.count_nonzero())
        self._itemsize.fill_(y.element_size())
        return CarryPenalty.apply(y, l1, self._penalty_weight) if l1.requires_grad else y

    def _compute(self, x: Tensor, parameters: list[Any], mask: Tensor | None) -> FfnOutput:
        sparse = self._path == "sparse"
        gate, up, down, gate_bias, up_bias, down_bias = (
            parameters if sparse else _Together.apply(*parameters)
        )
        keywords = {
            "gate_bias": gate_bias,
            "up_bias": up_bias,
            "down_bias": down_bias,
            "mask": mask,
        }
        if self._blended:
            keywords["silu_share"] = self._silu_weight
        return (sparse_ffn if sparse else dense_ffn)(x, gate, up, down, **keywords)

    def extra_repr(self) -> str:
        return f"path={self._path!r}"

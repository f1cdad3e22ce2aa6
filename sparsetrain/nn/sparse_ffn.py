"""A ReLU feed-forward network (FFN) that can run on a sparse or a dense path.

Pickles of whole models refer to `SparseFFN`, its instance attributes and `_save_by_output` by
name, so those names must not change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from sparsetrain.common.dtensors import is_dtensor
from sparsetrain.common.errors import UserError
from sparsetrain.nn import adapters
from sparsetrain.nn.penalty import AddPenaltyGradient
from sparsetrain.nn.shards import save_weights_by_reference
from sparsetrain.nn.weight_layout import WeightLayout
from sparsetrain.ops.ffn import fp8_gate
from sparsetrain.ops.ffn.decoding import (
    DENSE,
    UNIONS,
    decoding_ffn,
    describe_decoding,
    lay_out_by_neuron,
)
from sparsetrain.ops.ffn.dense import dense_ffn, hidden_values
from sparsetrain.ops.ffn.function import run_sparse_path
from sparsetrain.ops.ffn.interface import FfnOutput, check_arguments, is_squared
from sparsetrain.ops.fp8 import norm_output_bound

Projections = tuple[nn.Linear | None, nn.Linear, nn.Linear]
"""An FFN's gate, up and down projections. The gate is None if the FFN is not gated."""

# torch 2.11's compiler saves the outputs of autograd functions in a checkpointed region, such as
# the GEMMs on cached casts, unless a policy with no op to save forbids it. 2.13 needs none.
_NEEDS_CHECKPOINT_POLICY = torch.__version__ < "2.13"
_SAVE_NO_OP = partial(create_selective_checkpoint_contexts, [])


class SparseFFN(nn.Module):
    """A ReLU FFN that can skip the neurons that do not fire.

    It computes down(relu(gate(x)) ⊙ up(x)), or down(relu(up(x))) if it is not gated, and its
    projections have Llama's names: `gate_proj`, `up_proj` and `down_proj`. The sparse and the dense
    path compute the same function. A `SparsityController` adds the L1 term that makes the
    activations sparse, and moves `path` to whichever is faster.

    The FFN reads its projections' weights and never calls them. So their forward hooks do not run,
    and a projection with a `forward` of its own is refused. The adapters of `peft` are the
    exception: the dense path calls them, and the sparse path adds LoRA to the weights.

    Args:
        hidden_size: The number of input and output features.
        intermediate_size: The number of neurons.
        gated: Whether there is a gate projection.
        bias: Whether the projections have biases.
        activation: `"relu"`, or `"relu2"` for the square of the ReLU.
        path: The initial path, `"sparse"` or `"dense"`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Attributes:
        l1: The last call's mean over tokens of Σ|hidden|, as a scalar without a gradient.
        firing: [intermediate_size]. On how many of the last call's tokens each neuron fired.
        tokens: The number of tokens that the last call counted, as a scalar tensor.
    """

    activation = "relu"  # Pickles from before squared ReLU have no such attribute of their own.
    _layout = WeightLayout()
    # The activation that `_silu_share` is the share of. `patch` may make it a GELU.
    _smooth = "silu"
    _silu_share = 0.0
    # Whether `_silu_share` is above zero. Compiled code reads this flag and not the share, so it is
    # recompiled once when the change to ReLU ends, and not at every step.
    _blended = False
    _on_change: Callable[[float], None] | None = None
    # Whether `prepare_for_decoding` has been called.
    _decoding = False
    # Whether the dense path saves only its input, and recomputes the rest in backward.
    _recomputes = False
    # In how many slices the sparse path takes the tokens of a training call, to need less scratch.
    _slices = 1
    # Whether the gate multiplies in FP8 during training, and the RMSNorm before it, if known.
    _fp8_gate = False
    _norm: nn.Module | None = None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        gated: bool = True,
        bias: bool = False,
        activation: str = "relu",
        path: str = "sparse",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        is_squared(activation)  # This raises for an unknown name.
        self.activation = activation
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.path = path
        self.gate_proj = (
            nn.Linear(hidden_size, intermediate_size, bias, device, dtype) if gated else None
        )
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)
        self._allocate_state()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Apply the FFN, and record `l1`, `firing` and `tokens`.

        Args:
            x: [..., hidden_size]. The input.
            mask: [...]. Tokens where the mask is zero still get their output, but count in neither
                the L1 term nor the statistics.

        Returns:
            The output, of the same shape as `x`.
        """
        # Loaders assign weights on another device without calling `to` on the module.
        self._move_state_to_weights()
        if self._has_adapters:
            y, l1, firing = self._run_with_adapters(x, mask)
        else:
            parameters = self._weights_and_biases()
            if self._decoding and not self._blended and not torch.is_grad_enabled():
                return decoding_ffn(x, parameters, self._path == "sparse", self.activation)
            with save_weights_by_reference(parameters):
                y, l1, firing = self._run_path(x, parameters, mask)

        # The statistics are overwritten, not accumulated, because activation checkpointing runs
        # this method twice.
        self.l1.copy_(l1.detach())
        self.firing.copy_(firing)
        self.tokens.fill_(x.numel() // x.shape[-1] if mask is None else mask.count_nonzero())
        self._itemsize.fill_(y.element_size())
        return AddPenaltyGradient.apply(y, l1, self._penalty_weight) if l1.requires_grad else y

    def _weights_and_biases(self) -> list[Any]:
        """Return the weights of gate, up and down, and then their biases. Absent ones are None."""
        layers = self._projections()
        weights = [None if layer is None else self._checked_weight(layer) for layer in layers]
        biases = [None if layer is None else layer.bias for layer in layers]
        return self._layout.arrange(weights, biases)

    def _checked_weight(self, layer: nn.Linear) -> Tensor:
        """Return a layer's weight, or raise if multiplying by it is not what the layer computes."""
        if type(layer).forward is not nn.Linear.forward and type(layer) not in self._layout.classes:
            raise UserError(
                "SparseFFN reads its projections' weights without calling them, so it would "
                f"skip {type(layer).__name__}.forward."
            )
        weight = layer.weight
        if is_dtensor(weight):
            raise UserError(
                "A SparseFFN needs whole weights, but one is a DTensor during the forward pass. "
                "Apply fully_shard to the FFN or to a module around it, and not to its "
                "projections. Tensor parallelism is not supported."
            )
        return weight

    @property
    def _has_adapters(self) -> bool:
        """Whether `peft` has wrapped a projection. For the package's own use."""
        return any(adapters.is_adapter(layer) for layer in self._projections())

    def _adapter_obstacle(self) -> str | None:
        """Return why an adapter rules out the sparse path, or None. For the package's own use."""
        for layer in self._projections():
            if adapters.is_adapter(layer) and (reason := adapters.unmergeable_reason(layer)):
                return reason
        return None

    def _run_with_adapters(self, x: Tensor, mask: Tensor | None) -> FfnOutput:
        """Run the sparse path on the sums of the weights and LoRA, or else call the layers."""
        if self._path == "dense":
            return self._call_layers(x, mask)
        if reason := self._adapter_obstacle():
            adapters.warn_of_dense_path(reason)
            return self._call_layers(x, mask)

        gate, up, down = self._projections()
        sums = []
        weights: list[Any] = [None] * 3
        biases: list[Any] = [None] * 3
        for index, layer in enumerate((gate, None if up is gate else up, down)):
            if layer is not None:
                self._checked_weight(adapters.base_layer(layer))
                lora_sum, biases[index] = adapters.lora_weights(layer)
                weights[index] = lora_sum.compute()
                sums.append((lora_sum, weights[index]))
        with adapters.recompute_in_backward(sums):
            return self._run_path(x, self._layout.arrange(weights, biases), mask)

    def _call_layers(self, x: Tensor, mask: Tensor | None) -> FfnOutput:
        """Run the dense path by calling the projections, which serves any adapter."""
        gate, up, down = self._projections()
        outputs: tuple[Tensor | None, Tensor]
        if gate is up:
            outputs = self._layout.split_outputs(self._call_layer(up, x))
        else:
            outputs = (None if gate is None else self._call_layer(gate, x), self._call_layer(up, x))
        share = self._silu_weight if self._blended else None
        h, l1, firing = hidden_values(*outputs, mask, self.activation, self._smooth, share)
        return FfnOutput(self._call_layer(down, h), l1, firing)

    def _call_layer(self, layer: nn.Module, x: Tensor) -> Tensor:
        return layer(x)

    def _run_path(self, x: Tensor, parameters: list[Any], mask: Tensor | None) -> FfnOutput:
        """Run the current path on the result of `_weights_and_biases`."""
        if self._path == "dense":
            parameters = _GroupGradients.apply(*parameters)
        run = partial(self._call_op, self._path)
        if self._recomputes and self._path == "dense" and torch.is_grad_enabled():
            options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
            if _NEEDS_CHECKPOINT_POLICY and torch.compiler.is_compiling():
                options["context_fn"] = _SAVE_NO_OP
            # Each parameter is an argument of its own, so that saved-tensor hooks see it.
            return checkpoint(run, x, mask, *parameters, **options)
        return run(x, mask, *parameters)

    def _call_op(self, path: str, x: Tensor, mask: Tensor | None, *parameters: Any) -> FfnOutput:
        share = self._silu_weight if self._blended else None
        if self._fp8_gate and self.training:
            bound = norm_output_bound(self._norm, x)
            arguments = (x, list(parameters), mask, self.activation, bound)
            if path == "dense":
                return fp8_gate.dense_path(*arguments, self._smooth, share)
            return fp8_gate.sparse_path(*arguments, self._slices)
        if path == "sparse":
            check_arguments(x, list(parameters), mask)
            return run_sparse_path(x, list(parameters), mask, self.activation, [], self._slices)
        gate, up, down, gate_bias, up_bias, down_bias = parameters
        return dense_ffn(
            x,
            gate,
            up,
            down,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            mask=mask,
            activation=self.activation,
            smooth=self._smooth,
            smooth_share=share,
        )

    @property
    def path(self) -> str:
        """The path that the FFN runs on, `"sparse"` or `"dense"`. Change it only between steps."""
        return self._path

    @path.setter
    def path(self, path: str) -> None:
        if path not in ("sparse", "dense"):
            raise UserError(
                f"An FFN's path must be 'sparse' or 'dense', not {path!r}. "
                "For 'auto', use a SparsityController."
            )
        if path == "sparse" and self._blended:
            raise UserError(
                "An FFN has no zeros to skip until its change from SiLU or GELU to ReLU is over."
            )
        self._path = path

    @property
    def silu_share(self) -> float:
        """SiLU's share s of the activation, which is s · silu + (1 − s) · relu.

        In an FFN that `patch` found with GELU, it is GELU's share.
        """
        return self._silu_share

    def start_from_silu(self, on_change: Callable[[float], None] | None = None) -> None:
        """Use SiLU, on the dense path, until a controller with `relu_steps` changes it to ReLU.

        Args:
            on_change: A function that is called with each new value of `silu_share`.

        Raises:
            UserError: If the FFN's activation is squared ReLU.
        """
        self._start_from("silu", on_change)

    def _start_from(self, smooth: str, on_change: Callable[[float], None] | None = None) -> None:
        """Start from any of `SMOOTH_ACTIVATIONS`. For the package's own use."""
        if is_squared(self.activation):
            raise UserError(
                "An FFN can change from SiLU only to ReLU, but this one's activation is 'relu2'."
            )
        self._smooth = smooth
        self._on_change = on_change
        self._set_silu_share(1.0)

    def _set_silu_share(self, share: float) -> None:
        """Change `silu_share`, which also selects the dense path. For the package's own use."""
        if share == self._silu_share:
            return
        self._silu_share = share
        self._blended = share > 0
        self._path = "dense"
        self._silu_weight.fill_(share)
        if self._on_change is not None:
            self._on_change(share)

    def prepare_for_decoding(self) -> None:
        """Switch to the inference kernels for all later calls that have gradients turned off.

        Such calls compute only the output, and leave the statistics as they are. With up to 16
        tokens they read only the fired neurons' weights of the up and down projections. With more
        they use dense GEMMs, or the union kernels if there are many thousands of tokens and `path`
        is `"sparse"`.

        The down projection's weight is stored transposed, so that each neuron's weights are
        contiguous. All parameters keep their names, shapes and values.
        """
        for linear in self._lay_out_by_neuron():
            if not self._decoding:
                linear.register_state_dict_post_hook(_save_by_output)
        self._decoding = True

    def _lay_out_by_neuron(self) -> set[nn.Linear]:
        """Make each neuron's weights contiguous, and return the projections that this changes."""
        gate, up, down = map(adapters.base_layer, self._projections())
        # A transposed layout has down's weights by neuron already, but not the others'.
        linears = {gate or up, up} if self._layout.transposed else {down}
        for linear in linears:
            lay_out_by_neuron(linear.weight)
        return linears

    def describe(self, tokens: int) -> str:
        """Return the name of the kernel that a call on `tokens` tokens runs with gradients off."""
        if self._decoding and not self._blended and not self._has_adapters:
            _, _, down = self._projections()
            return describe_decoding(tokens, down.weight, self._path == "sparse")
        return UNIONS if self._path == "sparse" else DENSE

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, path={self._path!r}"

    def _projections(self) -> Projections:
        """Return the gate, up and down projections. For the package's own use.

        Use this in place of the attributes, since a subclass may keep the projections elsewhere.
        """
        return self.gate_proj, self.up_proj, self.down_proj

    @property
    def _relu_proj(self) -> nn.Linear:
        """The projection that feeds the ReLU, and so decides firing. For the package's own use."""
        gate, up, _ = self._projections()
        return up if gate is None else gate

    @torch.inference_mode(False)
    def _allocate_state(self) -> None:
        """Allocate the statistics and the scalars of the forward pass on the weights' device.

        They are plain attributes, because buffers would be cast with the model and broadcast by
        DDP.
        """
        device = self._relu_proj.weight.device
        self.l1 = torch.zeros((), dtype=torch.float32, device=device)
        self.firing = torch.zeros(self.intermediate_size, dtype=torch.int32, device=device)
        self.tokens = torch.zeros((), dtype=torch.int32, device=device)
        # The gradient of `l1`, which is set during the backward pass. See penalty.py.
        self._penalty_weight = torch.zeros_like(self.l1)
        # `silu_share` as a tensor, so that a new value does not cause a recompilation.
        self._silu_weight = torch.full_like(self.l1, self._silu_share)
        # The bytes per element of the last output, from which the controller learns the compute
        # dtype. It is a tensor because compiled activation checkpointing forbids setting
        # attributes.
        self._itemsize = torch.zeros_like(self.l1)

    def _move_state_to_weights(self) -> None:
        """Allocate the state again if the weights have moved to another device."""
        if self.l1.device != self._relu_proj.weight.device:
            self._allocate_state()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `to`, `cuda` and their like all end up here, and move only parameters and buffers.
        super()._apply(fn, recurse)
        self._move_state_to_weights()
        return self


def find_sparse_ffns(model: nn.Module) -> list[SparseFFN]:
    """Return every `SparseFFN` in `model`, in the order of `model.modules()`."""
    return [module for module in model.modules() if isinstance(module, SparseFFN)]


def sparse_ffn_projections(model: nn.Module) -> set[nn.Linear]:
    """Return the Linear layers of `model` whose weights a `SparseFFN` reads."""
    ffns = find_sparse_ffns(model)
    layers = {layer for ffn in ffns for layer in ffn._projections() if layer is not None}
    # An adapter holds the projection, and LoRA's two matrices, as Linear layers of its own.
    return {
        each for layer in layers for each in layer.modules() if isinstance(each, nn.Linear)
    } | layers


class _GroupGradients(torch.autograd.Function):
    """An identity that makes the dense path emit its gradients as the sparse path does.

    The gradients then arrive all at once and in the same order. ZeRO fills its buckets in the order
    of arrival, so the ranks must agree on that order even when they are on different paths.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor | None) -> tuple[Tensor | None, ...]:
        views = tuple(None if tensor is None else tensor.view_as(tensor) for tensor in parameters)
        frozen_views = [
            view
            for view, tensor in zip(views, parameters, strict=True)
            if tensor is not None and not tensor.requires_grad
        ]
        ctx.mark_non_differentiable(*frozen_views)
        return views

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients


def _save_by_output(
    layer: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object
) -> None:
    """Put a row-major copy of a projection's transposed weight into a state dict.

    safetensors saves only contiguous tensors. With `keep_vars=True` the state dict holds the
    parameter itself, which is left in place.
    """
    weight = state[f"{prefix}weight"]
    if not isinstance(weight, nn.Parameter):
        state[f"{prefix}weight"] = weight.contiguous()

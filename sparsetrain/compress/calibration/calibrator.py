"""Observe the inputs of a block's layers on the calibration samples, and sum their Hessians."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsetrain.atlas.zones import sparse_gram_wins
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.compat import torch_internals
from sparsetrain.compress.calibration.activations import (
    OnProgress,
    StopForward,
    StreamedActivations,
    make_batches,
)
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.layers import LinearLayer, find_layers
from sparsetrain.models.streamed import StreamedModel
from sparsetrain.models.thresholds import threshold_hooks
from sparsetrain.ops.gram import pack_twell

TOKENS_PER_BATCH = {"cuda": 16384, "cpu": 2048}
_TRACED_TOKENS = 128

# For each matmul function, the positions of the input and of the weight among its arguments.
_MATMUL_ARGUMENTS: dict[Any, tuple[int, int]] = {
    F.linear: (0, 1),
    torch.addmm: (1, 2),
    torch.matmul: (0, 1),
    torch.mm: (0, 1),
    Tensor.matmul: (0, 1),
    Tensor.__matmul__: (0, 1),
}

HessianGroups = Iterator[tuple[list[LinearLayer], Hessian]]
"""Each Hessian of a block, after the layers that share it. The iterator keeps none that it gave."""


class LayerInputObserver(TorchFunctionMode):
    """A context that calls `on_input(layer, x)` before each matmul with one of `layers`' weights.

    It intercepts the matmuls themselves. Hooks on modules would miss the experts of a mixture,
    which are slices of one tensor. A weight is recognized by its address, so it must be loaded.
    """

    def __init__(
        self,
        model: StreamedModel,
        layers: Sequence[LinearLayer],
        on_input: Callable[[LinearLayer, Tensor], None],
    ) -> None:
        super().__init__()
        self._on_input = on_input
        self._layer_by_address = {
            layer.weight(model.module.get_parameter(layer.parameter)).data_ptr(): layer
            for layer in layers
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MATMUL_ARGUMENTS:
            input_index, weight_index = _MATMUL_ARGUMENTS[func]
            if len(args) > weight_index:
                self._record_micro_batch(args[input_index], args[weight_index])
        return func(*args, **(kwargs or {}))

    def _record_micro_batch(self, x: Tensor, weight: Tensor) -> None:
        layer = self._layer_by_address.get(weight.data_ptr())
        # The sizes tell the layer's matrix from other views that start at its address.
        if (
            layer is not None
            and x.shape[-1] == layer.in_features
            and weight.numel() == layer.in_features * layer.out_features
        ):
            self._on_input(layer, x)


class InputGroup(NamedTuple):
    """Layers that always get the same input, such as q, k and v, and so share one Hessian."""

    layers: list[LinearLayer]
    sparse: bool = False
    """Whether the input has so many zeros that its Hessian is summed from TwELL."""
    sees_each_token_once: bool = False
    """Whether the layers are called once, with all tokens. A routed expert gets only some."""

    @property
    def name(self) -> str:
        """The name of the first layer, which also names the group's Hessian."""
        return self.layers[0].name


class _TracedInput(NamedTuple):
    """The input of one call of a layer. Holding `x` keeps its address from being reused."""

    x: Tensor
    version: int
    """The tensor's version counter at the call, which reveals a later write in place."""


def _input_key(layer: LinearLayer, inputs: Sequence[_TracedInput]) -> Hashable:
    """Return a key that is equal for layers that read the very same memory in all their calls."""
    if not all(x.numel() for x, _ in inputs):
        return layer  # The address of an empty tensor says nothing.
    return tuple(
        (x.data_ptr(), x.flatten(0, -2).stride(), x.numel(), layer.in_features, version)
        for x, version in inputs
    )


def non_finite_input_error(model: StreamedModel, name: str) -> UserError:
    """Return the error for an infinity or a NaN in the input of the layer `name`."""
    hint = "" if model.dtype == torch.float32 else ", or need --dtype fp32"
    return UserError(f"The input of {name} is not finite. The weights before it are damaged{hint}.")


class Calibrator:
    """Takes the calibration samples through a model, and collects statistics of each block.

    Every method works on the next block, whose weights must be loaded. The ranks divide the samples
    among them, so all ranks must make each call. One short trace sequence, which is the same on
    every rank, runs ahead of the samples to find out which layers share an input.
    """

    def __init__(
        self, model: StreamedModel, samples: Sequence[Tensor], batch_size: int | None, ranks: Ranks
    ) -> None:
        self._model = model
        self._ranks = ranks
        self._sample_count = len(samples)
        self._next_block = 0

        longest = max(samples, key=len)
        if batch_size:
            tokens_per_batch = batch_size * len(longest)
        else:
            tokens_per_batch = TOKENS_PER_BATCH[model.device.type]
        own_samples = samples[ranks.rank :: ranks.size]
        self._batches = make_batches(own_samples, tokens_per_batch)
        self._samples = StreamedActivations(model, self._batches)
        self._traced_tokens = min(len(longest), _TRACED_TOKENS)
        self._trace = StreamedActivations(model, [longest[None, :_TRACED_TOKENS]])

        # The layer that the next block calls last. It is set only if the block calls each layer
        # exactly once whatever the tokens are, for then a pass that only observes can stop early.
        self._last_layer: LinearLayer | None = None

    def find_input_groups(self) -> list[InputGroup]:
        """Group the layers of the next block by their input, in the order of their use."""
        layers = find_layers(self._model, self._next_block)
        traced: dict[LinearLayer, list[_TracedInput]] = defaultdict(list)
        calls: list[LinearLayer] = []

        def record(layer: LinearLayer, x: Tensor) -> None:
            traced[layer].append(_TracedInput(x, torch_internals.version_counter(x)))
            calls.append(layer)

        self._trace.run_next_block(LayerInputObserver(self._model, layers, record), advance=False)

        each_called_once = len(calls) == len(traced) == len(layers)
        has_experts = any("expert" in layer.name for layer in layers)
        self._last_layer = calls[-1] if calls and each_called_once and not has_experts else None

        layers_by_input = defaultdict(list)
        for layer, inputs in traced.items():
            layers_by_input[_input_key(layer, inputs)].append(layer)
        groups = []
        for group_layers in layers_by_input.values():
            first = group_layers[0]
            x = traced[first][0].x
            sparse = x.numel() > 0 and sparse_gram_wins(x.count_nonzero().item() / x.numel())
            sees_each_token_once = (
                len(traced[first]) == 1
                and x.numel() == self._traced_tokens * first.in_features
                and not first.is_routed
            )
            groups.append(InputGroup(group_layers, sparse, sees_each_token_once))

        # A layer that the trace did not reach, such as a rarely used expert, is a group of its own.
        return groups + [InputGroup([layer]) for layer in layers if layer not in traced]

    def sum_hessians(
        self, groups: Sequence[InputGroup], on_progress: OnProgress, *, advance: bool
    ) -> dict[str, Hessian]:
        """Return the Hessian of each of `groups` by its name, summed over all ranks' samples.

        With `advance`, the same pass also moves the samples past the block.
        """
        hessians = {
            group.name: Hessian.zeros(group.layers[0].in_features, self._model.device)
            for group in groups
        }
        sparse_names = {group.name for group in groups if group.sparse}

        def accumulate(layer: LinearLayer, x: Tensor) -> None:
            rows = x.reshape(-1, layer.in_features)
            hessians[layer.name].add(pack_twell(rows) if layer.name in sparse_names else rows)
            if layer == self._last_layer and not advance:
                raise StopForward

        first_layers = [group.layers[0] for group in groups]
        observer = LayerInputObserver(self._model, first_layers, accumulate)
        self._samples.run_next_block(observer, advance=advance, on_progress=on_progress)

        self._reduce_over_ranks(list(hessians.values()))
        for name, hessian in hessians.items():
            if not torch.isfinite(hessian.matrix.diagonal()).all():
                raise non_finite_input_error(self._model, name)
        if advance:
            self._finish_block()
        return hessians

    def hessian_groups(
        self,
        layers: Container[LinearLayer],
        on_progress: OnProgress,
        thresholds: Mapping[str, float] | None = None,
    ) -> HessianGroups:
        """Sum the Hessians of the next block's `layers`, on the inputs that pass `thresholds`."""
        with threshold_hooks(self._model.module, thresholds or {}):
            groups = self._find_groups_among(layers)
            hessians = self.sum_hessians(groups, on_progress, advance=False)
        return ((group.layers, hessians.pop(group.name)) for group in groups)

    def skip_block(self) -> None:
        """Take the place of `hessian_groups`, for a block that an earlier job has compressed."""

    def observe_input(
        self, group: InputGroup, on_input: Callable[[Tensor], None], on_progress: OnProgress
    ) -> None:
        """Call `on_input(x)` with each input that `group` gets from this rank's samples."""

        def observe(layer: LinearLayer, x: Tensor) -> None:
            on_input(x)
            if self._last_layer is not None:
                raise StopForward  # No layer of this block is called a second time.

        observer = LayerInputObserver(self._model, group.layers[:1], observe)
        self._samples.run_next_block(observer, advance=False, on_progress=on_progress)

    def advance(self, on_progress: OnProgress) -> None:
        """Move the samples past the next block, with whatever weights it has now."""
        self._samples.run_next_block(on_progress=on_progress)
        self._finish_block()

    def _find_groups_among(self, layers: Container[LinearLayer]) -> list[InputGroup]:
        """Return the next block's input groups, with only their layers that are in `layers`."""
        groups = []
        for group in self.find_input_groups():
            if wanted := [layer for layer in group.layers if layer in layers]:
                groups.append(group._replace(layers=wanted))
        return groups

    def _reduce_over_ranks(self, hessians: Sequence[Hessian]) -> None:
        """Add the other ranks' sums and token counts to `hessians`, in place."""
        tokens_by_rank = self._ranks.gather([hessian.tokens for hessian in hessians])
        for index, hessian in enumerate(hessians):
            hessian.tokens = sum(tokens[index] for tokens in tokens_by_rank)
            hessian.sequences = self._sample_count
            if self._ranks.size > 1:
                dist.all_reduce(hessian.matrix)

    def _finish_block(self) -> None:
        """Move the trace sequence past the block that the samples have just passed."""
        self._trace.run_next_block()
        if self._next_block == 0:
            self._trace.check_block_order()
        self._next_block += 1

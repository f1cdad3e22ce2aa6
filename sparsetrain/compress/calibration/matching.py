"""Calibrate each layer toward the original model, so that it corrects the layers before it.

The samples go through the model twice, side by side: once with the original weights, and once with
those that are compressed so far. Beside its Hessian XᵀX, a layer gets the sum XᵀD, where X is its
input in the compressed model. The drift D is how far its output there falls short of the original
model's. `compress/reconstruction.py` turns that sum into a correction of the weights.

Where the output is added straight to the residual stream, D is measured after the addition. The
layer then corrects the error that the stream has gathered, too. A few tokens, such as a
sequence's first, can have a stream a hundred times as large as the rest. The next norm undoes that,
but their errors would decide the whole fit, so both sums scale those tokens down.
"""

import weakref
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.common.ranks import Ranks
from sparsetrain.compat import torch_internals
from sparsetrain.compress.calibration.activations import (
    OnProgress,
    StopForward,
    StreamedActivations,
    progress_within,
)
from sparsetrain.compress.calibration.calibrator import (
    Calibrator,
    HessianGroups,
    InputGroup,
    LayerInputObserver,
    non_finite_input_error,
)
from sparsetrain.compress.layers import LinearLayer
from sparsetrain.compress.reconstruction import MatchedHessian
from sparsetrain.models.streamed import StreamedModel
from sparsetrain.models.thresholds import threshold_hooks
from sparsetrain.ops.gram import pack_twell

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)
_MAX_RELATIVE_NORM = 3.0  # A token counts as if its output were at most this many times the median.


class _LayerProbe(LayerInputObserver):
    """A context that records a layer's input, and on request its output, in one call of a block.

    Args:
        model: The model, with the layer's weight loaded.
        layer: The layer.
        wants_output: Whether to record `output` too. If the layer's output is first used in an
            addition, that is the sum.
        stop: Whether to end the forward pass once all is recorded.
    """

    def __init__(
        self, model: StreamedModel, layer: LinearLayer, *, wants_output: bool, stop: bool
    ) -> None:
        # A bound method would form a cycle, and keep the tensors until the next garbage collection.
        probe = weakref.proxy(self)
        super().__init__(model, [layer], lambda layer, x: probe._record_input(layer, x))
        self._wants_output = wants_output
        self._stop = stop
        self._is_done = False
        # The layer's own result, with the version that shows whether it has been written to since.
        self._product: tuple[Tensor, int] | None = None
        self.x: Tensor | None = None
        self.output: Tensor | None = None

    def _record_input(self, layer: LinearLayer, x: Tensor) -> None:
        # A pass that goes on might write into the input.
        self.x = (x if self._stop else x.clone()).reshape(-1, layer.in_features)
        if not self._wants_output:
            self._finish()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_done:
            return func(*args, **(kwargs or {}))
        result = super().__torch_function__(func, types, args, kwargs)
        if self._product is not None:
            self._follow_product(func, args, result)
        elif self.x is not None and self._wants_output:
            self._product = (result, torch_internals.version_counter(result))
            self.output = result.clone()
        return result

    def _follow_product(self, func: Any, args: Sequence[Any], result: Any) -> None:
        """Finish if this call is the first to compute with the layer's result. Views do not."""
        assert self._product is not None
        product, version = self._product
        operands = [arg for arg in args if isinstance(arg, Tensor)]
        is_used = any(operand.data_ptr() == product.data_ptr() for operand in operands)
        if not is_used or not isinstance(result, Tensor):
            return
        if func in _ADDITIONS and all(x.numel() == product.numel() for x in operands):
            self.output = result.clone()
            self._finish()
        elif (
            result.data_ptr() != product.data_ptr()
            or torch_internals.version_counter(product) != version
        ):
            self._finish()

    def _finish(self) -> None:
        self._is_done = True
        if self._stop:
            raise StopForward


def _product_in_fp32(x: Tensor, y: Tensor) -> Tensor:
    """Return xᵀy in fp32. It is not symmetric, so the kernel of `ops.gram` would save nothing."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x.T, y.to(x.dtype), out_dtype=torch.float32)
    return x.T.float() @ y.float()


def _token_scales(output: Tensor) -> Tensor:
    """Return a factor up to 1 for each token of `output` [sequences, tokens, width]."""
    norms = torch.linalg.vector_norm(output, dim=2, keepdim=True, dtype=torch.float32)
    limits = _MAX_RELATIVE_NORM * norms.median(1, keepdim=True).values
    return torch.where((norms > limits) & (limits > 0), limits / norms, 1).to(output.dtype)


class MatchingCalibrator(Calibrator):
    """A `Calibrator` that also keeps the original model's activations, and gives `MatchedHessian`s.

    The two models may route a token to different experts, so routed experts get plain Hessians.
    """

    def __init__(
        self, model: StreamedModel, samples: Sequence[Tensor], batch_size: int | None, ranks: Ranks
    ) -> None:
        super().__init__(model, samples, batch_size, ranks)
        self._original = StreamedActivations(model, self._batches)
        self._hidden_size = model.module.get_input_embeddings().weight.shape[-1]

    def hessian_groups(
        self,
        layers: Container[LinearLayer],
        on_progress: OnProgress,
        thresholds: Mapping[str, float] | None = None,
    ) -> HessianGroups:
        """Yield the Hessians of the next block's `layers`, each summed only when it is asked for.

        The block's original weights must be loaded at the start. Before the caller takes another
        Hessian, it puts the compressed weights of the last one's layers into the model. The
        `thresholds` apply to the compressed model only.
        """
        thresholds = thresholds or {}
        with threshold_hooks(self._model.module, thresholds):
            groups = self._find_groups_among(layers)
        matched = [group for group in groups if group.sees_each_token_once]
        others = [group for group in groups if not group.sees_each_token_once]
        originals = self._loaded_weights(layer.parameter for g in matched for layer in g.layers)

        passes = len(matched) + bool(others)
        for index, group in enumerate(matched):
            on_pass = progress_within(on_progress, index / passes, (index + 1) / passes)
            is_last = group is matched[-1]
            yield group.layers, self._sum_matched(group, originals, thresholds, on_pass, is_last)
        if not matched:
            self.skip_block()
        if others:
            on_pass = progress_within(on_progress, len(matched) / passes, 1.0)
            with threshold_hooks(self._model.module, thresholds):
                hessians = self.sum_hessians(others, on_pass, advance=False)
            for group in others:
                yield group.layers, hessians.pop(group.name)

    def skip_block(self) -> None:
        self._original.run_next_block()

    def _loaded_weights(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._model.module.get_parameter(name) for name in names}

    def _sum_matched(
        self,
        group: InputGroup,
        originals: Mapping[str, Tensor],
        thresholds: Mapping[str, float],
        on_progress: OnProgress,
        advance_original: bool,
    ) -> MatchedHessian:
        """Return the sums of one group, and leave the compressed weights in the model.

        With `advance_original`, the same pass moves the original activations past the block.
        """
        model = self._model
        layer = group.layers[0]
        compressed = self._loaded_weights(originals)
        # Other layers' drift follows from that of their input, which is usually the narrower side.
        by_output = len(group.layers) == 1 and layer.out_features == self._hidden_size
        width = layer.out_features if by_output else layer.in_features
        hessian = MatchedHessian(self._zeros(layer.in_features, layer.in_features))
        products = self._zeros(2, layer.in_features, width)

        for batch in range(len(self._samples)):
            model.set_tensors(originals)
            original = _LayerProbe(model, layer, wants_output=by_output, stop=not advance_original)
            self._original.run_batch(batch, original, keep_output=advance_original)

            model.set_tensors(compressed)
            ours = _LayerProbe(model, layer, wants_output=by_output, stop=True)
            with threshold_hooks(model.module, thresholds):
                self._samples.run_batch(batch, ours, keep_output=False)

            if (x := ours.x) is not None:
                wanted = original.output if by_output else original.x
                reached = ours.output if by_output else x
                shape = (*self._batches[batch].shape, -1)  # [sequences, tokens, width]
                is_complete = len(x) == self._batches[batch].numel()
                if is_complete and wanted is not None and reached is not None:
                    x = x.reshape(shape)
                    drift = wanted.reshape(shape) - reached.reshape(shape)
                    if by_output:
                        scales = _token_scales(wanted.reshape(shape))
                        x = x * scales.to(x.dtype)
                        drift *= scales
                    halves = zip(x.tensor_split(2, 1), drift.tensor_split(2, 1), strict=True)
                    for product, (x_half, drift_half) in zip(products, halves, strict=True):
                        product += _product_in_fp32(x_half.flatten(0, 1), drift_half.flatten(0, 1))
                    x = x.flatten(0, 1)
                hessian.add(pack_twell(x) if group.sparse else x)
            on_progress((batch + 1) / len(self._samples))
        if advance_original:
            self._original.finish_block()

        self._reduce_over_ranks([hessian])
        if self._ranks.size > 1:
            dist.all_reduce(products)
        if not (hessian.matrix.diagonal().isfinite().all() and products.isfinite().all()):
            raise non_finite_input_error(model, group.name)
        for member in group.layers:
            weight = member.weight(originals[member.parameter])
            hessian.drifts[member.name] = products if by_output else products @ weight.T.float()
        return hessian

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._model.device)

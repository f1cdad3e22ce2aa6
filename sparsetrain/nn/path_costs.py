"""Predict each FFN's cost: its time on the sparse path divided by its time on the dense path."""

import functools

import torch
from torch import Tensor

from sparsetrain.atlas.ffn import cost_model, launch_cost, sparse_cost
from sparsetrain.atlas.zones import ffn_correction, has_ffn_costs
from sparsetrain.common import devices
from sparsetrain.nn.adapters import warn_of_dense_path
from sparsetrain.nn.path_timing import DENSITIES, TimedFfn, path_timings
from sparsetrain.nn.sparse_ffn import SparseFFN
from sparsetrain.ops.ffn.function import uses_hopper_backend

_DTYPE_BY_ITEMSIZE = {2: torch.bfloat16, 4: torch.float32, 8: torch.float64}
# With LoRA the dense path saves a third of its GEMMs, those of the frozen weights' gradients. The
# sparse path still computes these, since LoRA's gradients come from them.
_LORA_FACTOR = 1.5
# Slices come with activation checkpointing, which launches the forward pass twice. This factor on
# the launches' cost is fitted to a step of the 1.5B on an H100.
_SLICED_LAUNCH_FACTOR = 1.6
# The curve of an FFN that is to stay dense: a cost of 2, whatever fires.
_NEVER_SPARSE = [(1.0 + index, 2.0) for index in range(len(DENSITIES))]


class PathCosts:
    """The costs of a model's FFNs, from the atlas's cost model or, on other GPUs, from timings."""

    def __init__(self, ffns: list[SparseFFN], device: torch.device) -> None:
        self._ffns = ffns
        self._device = device
        shapes = [(ffn.hidden_size, ffn.intermediate_size) for ffn in ffns]
        is_hopper = all(uses_hopper_backend(device, *shape) for shape in shapes)
        self._model = cost_model(device, is_hopper)

        # [ffns]: the shape of each FFN, and the factor that fits the model to the atlas's probes.
        self._hidden, self._neurons = torch.tensor(shapes, device=device).unbind(1)
        gated = [ffn._projections()[0] is not None for ffn in ffns]
        self._gated = torch.tensor(gated, device=device)
        takes_slices = is_hopper or device.type == "cuda"  # The reference backend does not.
        slices = [ffn._slices if takes_slices else 1 for ffn in ffns]
        self._slices = torch.tensor(slices, device=device)
        self._launch_factor = torch.where(self._slices > 1, _SLICED_LAUNCH_FACTOR, 1.0)
        corrections = [ffn_correction(device, self._model.path, *shape) for shape in shapes]
        self._correction = torch.tensor(corrections, device=device)

        self._needs_timing = not all(
            has_ffn_costs(device, self._model.path, *s) for s in set(shapes)
        )
        # After timing: the tokens [ffns] that were timed, and curves [ffns, points, 2] of the
        # model's cost and the measured one.
        self._timed: tuple[Tensor, Tensor] | None = None

    def predict(self, rates: Tensor, tokens_per_call: Tensor) -> Tensor:
        """Return the costs [ffns], given the neurons' firing `rates` [ffns, width].

        Where the paths have to be timed, the first call does that. No later call is a host sync.
        """
        costs = self._predict_full_training(rates, tokens_per_call)
        for index, ffn in enumerate(self._ffns):
            if ffn._has_adapters and not ffn._relu_proj.weight.requires_grad:
                costs[index] *= _LORA_FACTOR
        return costs

    def _predict_full_training(self, rates: Tensor, tokens_per_call: Tensor) -> Tensor:
        tokens_per_slice = tokens_per_call / self._slices
        if self._needs_timing:
            self._needs_timing = False
            self._timed = self._time_paths(tokens_per_slice)
        if self._timed is not None:
            tokens, curves = self._timed
            problem = (self._neurons, self._hidden, tokens, self._gated)
            return _interpolate(sparse_cost(rates, *problem, self._model), curves)

        problem = (self._neurons, self._hidden, tokens_per_slice, self._gated)
        device_cost = sparse_cost(rates, *problem, self._model) * self._correction
        # However fast its kernels are, the sparse path takes as long as their launches on the host.
        return device_cost.maximum(launch_cost(*problem, self._model) * self._launch_factor)

    def _time_paths(self, tokens_per_call: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the value of `_timed`, which is None if the sparse path has no kernels to time."""
        problems = [
            TimedFfn(
                tokens=max(round(tokens), 1),
                hidden=ffn.hidden_size,
                neurons=ffn.intermediate_size,
                gated=ffn._projections()[0] is not None,
                dtype=_DTYPE_BY_ITEMSIZE.get(int(ffn._itemsize), torch.bfloat16),
            )
            for ffn, tokens in zip(self._ffns, tokens_per_call.tolist(), strict=True)
        ]
        if all(devices.kernel_unsupported_reason(self._device, p.dtype) for p in problems):
            return None
        tokens, curves = zip(*map(functools.cache(self._curve), problems), strict=True)
        return torch.tensor(tokens, device=self._device), torch.tensor(curves, device=self._device)

    def _curve(self, problem: TimedFfn) -> tuple[int, list[tuple[float, float]]]:
        """Return the tokens that were timed, and the sorted (model's cost, measured cost) pairs."""
        reason = devices.kernel_unsupported_reason(self._device, problem.dtype)
        if reason is None:
            try:
                records = path_timings(problem, self._device, self._model)
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                reason = "there is too little free memory to time both paths. Set sparsity.path"
            else:
                if all(record.accurate for record in records):
                    pairs = [(1 / each.expected_speedup, 1 / each.speedup) for each in records]
                    return records[0].shape[0], sorted(pairs)
                reason = "their kernels gave a wrong result on this GPU. Run `sparsetrain doctor`"
        warn_of_dense_path(reason)
        return problem.tokens, _NEVER_SPARSE


def _interpolate(x: Tensor, curves: Tensor) -> Tensor:
    """Evaluate piecewise linear `curves` [ffns, points, 2] at x [ffns].

    A curve is flat before its first point, and proportional to x after its last.
    """
    xs, ys = curves.unbind(2)
    progress = ((x[:, None] - xs[:, :-1]) / xs.diff().clamp(min=1e-9)).clamp(0, 1)
    return (ys[:, 0] + (progress * ys.diff()).sum(1)) * (x / xs[:, -1]).clamp(min=1)

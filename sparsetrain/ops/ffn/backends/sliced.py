"""Runs a GPU backend on one slice of the tokens after another, which divides its scratch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div, round_up
from sparsetrain.formats.twell import TILE
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.ops.ffn.backends.gpu_weights import cast_down_by_neuron, cast_gate_and_up
from sparsetrain.ops.ffn.interface import Backend, FfnWeights

_Slice = tuple[slice, Tensor | None, list[Tensor], Fp8Operands | None]
"""The rows of a slice, with their share of the token mask, the saved tensors and the FP8 input."""


class SlicedBackend:
    """A `Backend` that calls `backend` on at most `slices` slices, each of whole tiles of tokens.

    The slices share one cast of the weights. Their gradients are summed in the parameters' dtypes.
    """

    def __init__(self, backend: Backend, slices: int) -> None:
        self._backend = backend
        self._slices = slices

    def empty_saved(self, x: Tensor, weights: FfnWeights) -> list[Tensor]:
        parts = [self._backend.empty_saved(x[rows], weights) for rows in self._rows(x)]
        return [tensor for part in parts for tensor in part]

    def forward(
        self,
        x: Tensor,
        weights: FfnWeights,
        squared: bool,
        token_mask: Tensor | None,
        saved: list[Tensor],
        fp8: Fp8Operands | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        casts = _cast_matrices(weights, x.dtype)
        outputs = [
            self._backend.forward(x[rows], casts, squared, mask, its_saved, its_fp8)
            for rows, mask, its_saved, its_fp8 in self._split(x, token_mask, saved, fp8)
        ]
        ys, l1_sums, firings = zip(*outputs, strict=True)
        firing = torch.stack(firings).sum(0, dtype=torch.int32)
        return torch.cat(ys), torch.stack(l1_sums).sum(), firing

    def backward(
        self,
        x: Tensor,
        weights: FfnWeights,
        squared: bool,
        token_mask: Tensor | None,
        saved: list[Tensor],
        dy: Tensor,
        d_l1: Tensor,
        needs_input_grad: bool,
        needs_weight_grads: bool,
        fp8: Fp8Operands | None,
    ) -> tuple[Tensor | None, FfnWeights | None]:
        casts = _cast_matrices(weights, x.dtype)
        needs = (needs_input_grad, needs_weight_grads)
        dxs = []
        totals = None
        for rows, mask, its_saved, its_fp8 in self._split(x, token_mask, saved, fp8):
            dx, gradients = self._backend.backward(
                x[rows], casts, squared, mask, its_saved, dy[rows], d_l1, *needs, its_fp8
            )
            if dx is not None:
                dxs.append(dx)
            if gradients is not None:
                totals = _accumulate(totals, gradients, weights)
            del gradients  # before the next slice takes its scratch
        return torch.cat(dxs) if dxs else None, totals

    def _rows(self, x: Tensor) -> list[slice]:
        tokens = x.shape[0]
        length = round_up(ceil_div(tokens, self._slices), TILE)
        return [slice(start, start + length) for start in range(0, tokens, length)]

    def _split(
        self, x: Tensor, token_mask: Tensor | None, saved: list[Tensor], fp8: Fp8Operands | None
    ) -> Iterator[_Slice]:
        all_rows = self._rows(x)
        saved_per_slice = len(saved) // len(all_rows)
        for index, rows in enumerate(all_rows):
            yield (
                rows,
                None if token_mask is None else token_mask[rows],
                saved[index * saved_per_slice : (index + 1) * saved_per_slice],
                None if fp8 is None else fp8._replace(x=fp8.x[rows]),
            )


def _cast_matrices(weights: FfnWeights, dtype: torch.dtype) -> FfnWeights:
    """Return the weights as the kernels read them, so that a backend need not copy them."""
    gate, *up = cast_gate_and_up(weights, dtype)
    down = cast_down_by_neuron(weights, dtype).T
    return weights._replace(gate=gate, up=up[0] if up else None, down=down)


def _accumulate(
    totals: FfnWeights | None, gradients: FfnWeights, weights: FfnWeights
) -> FfnWeights:
    """Add a slice's gradients to `totals`, which are None before the first slice."""
    if totals is None:
        pairs = zip(gradients, weights, strict=True)
        return FfnWeights._make(None if g is None else g.to(weight) for g, weight in pairs)
    for total, gradient in zip(totals, gradients, strict=True):
        if total is not None and gradient is not None:
            total += gradient
    return totals

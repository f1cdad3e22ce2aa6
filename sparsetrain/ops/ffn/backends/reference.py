"""The sparse FFN's PyTorch reference, which runs on CPUs and wherever the kernels cannot.

It follows the kernels' plan. It packs g = relu(x gateᵀ) as TwELL, computes u = x upᵀ and h = g ⊙ u
only at the non-zeros of g, saves g and u for backward if they fit, and recomputes them otherwise.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.formats import TwELL
from sparsetrain.kernels.ffn.fp8_operands import Fp8Operands
from sparsetrain.ops.dtypes import accumulator_dtype
from sparsetrain.ops.ffn.interface import FfnWeights, saved_capacity


class _CsrPattern:
    """The coordinates of a sparse matrix's entries, ordered by row, with SDDMM and SpMM on them."""

    def __init__(self, row: Tensor, column: Tensor, shape: tuple[int, int]) -> None:
        self.row = row
        self.column = column
        self.shape = shape
        self.row_starts = F.pad(torch.bincount(row, minlength=shape[0]).cumsum(0), (1, 0))

    def sddmm(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the values of left rightᵀ at the entries."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            zeros = left.new_zeros(len(self.row))
            csr = torch.sparse_csr_tensor(
                self.row_starts, self.column, zeros, self.shape, check_invariants=False
            )
            return torch.sparse.sampled_addmm(csr, left, right.T).values()

    def spmm(self, values: Tensor, dense: Tensor) -> Tensor:
        """Return the sparse matrix that has `values` at the entries, multiplied by `dense`."""
        return F.embedding_bag(
            self.column,
            dense,
            self.row_starts,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )

    def transpose(self) -> tuple["_CsrPattern", Tensor]:
        """Return the transposed pattern, and the permutation that puts the entries in its order."""
        order = self.column.argsort(stable=True)
        return _CsrPattern(self.column[order], self.row[order], self.shape[::-1]), order


def _upcast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to `dtype`, as a dense GEMM in it would, and then cast to its accumulator dtype."""
    return tensor.to(dtype).to(accumulator_dtype(dtype)).contiguous()


def _compute_nonzeros(
    x: Tensor, weights: FfnWeights, fp8: Fp8Operands | None
) -> tuple[_CsrPattern, Tensor]:
    """Return where the gate fires, and the values there as [entries, 1 or 2]: g, and u if gated."""
    dtype = x.dtype
    bias = None if weights.gate_bias is None else _upcast(weights.gate_bias, dtype)
    if fp8 is None:
        dense_g = F.linear(_upcast(x, dtype), _upcast(weights.gate, dtype), bias).to(dtype)
    else:
        with torch.autocast(x.device.type, enabled=False):
            scaled = F.linear(fp8.x.float(), fp8.weight.float()) * (fp8.x_scale * fp8.weight_scale)
        dense_g = (scaled if bias is None else scaled + bias).to(dtype)
    dense_g.relu_()  # Activation: ReLU.
    token, neuron, g = TwELL.from_dense(dense_g).entries()
    pattern = _CsrPattern(token, neuron, (len(x), len(weights.gate)))
    if weights.up is None:
        return pattern, g[:, None]
    u = pattern.sddmm(_upcast(x, dtype), _upcast(weights.up, dtype))
    if weights.up_bias is not None:
        u = u + weights.up_bias[neuron]
    return pattern, torch.stack([g, u.to(dtype)], 1)


def _hidden(values: Tensor, squared: bool) -> Tensor:
    """Return h at the entries, given the values of `_compute_nonzeros`."""
    h = values.prod(1)  # g ⊙ u, or g alone
    return h * values[:, 0] if squared else h  # Activation: the square.


def empty_saved(x: Tensor, weights: FfnWeights) -> list[Tensor]:
    """Allocate the number of non-zeros, and room for their (token, neuron) and their values."""
    capacity = saved_capacity(x.shape[0], weights.gate.shape[0])
    count = x.new_zeros((), dtype=torch.int64)
    coordinates = x.new_zeros(2, capacity, dtype=torch.int32)
    values = x.new_zeros(capacity, 1 if weights.up is None else 2)
    return [count, coordinates, values]


def forward(
    x: Tensor,
    weights: FfnWeights,
    squared: bool,
    token_mask: Tensor | None,
    saved: list[Tensor],
    fp8: Fp8Operands | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, Σ|h| and the firing counts, as `Backend.forward` describes."""
    pattern, values = _compute_nonzeros(x, weights, fp8)
    if saved:
        saved_count, saved_coordinates, saved_values = saved
        count = len(values)
        saved_count.fill_(count)
        if count <= len(saved_values):
            saved_coordinates[:, :count] = torch.stack([pattern.row, pattern.column])
            saved_values[:count] = values

    h = _hidden(_upcast(values, x.dtype), squared)
    y = pattern.spmm(h, _upcast(weights.down.T, x.dtype))
    if weights.down_bias is not None:
        y += weights.down_bias

    unmasked = slice(None) if token_mask is None else token_mask[pattern.row]
    firing = torch.bincount(pattern.column[unmasked], minlength=len(weights.gate))
    return y.to(x.dtype), h[unmasked].abs().sum(), firing.int()


def backward(
    x: Tensor,
    weights: FfnWeights,
    squared: bool,
    token_mask: Tensor | None,
    saved: list[Tensor],
    dy: Tensor,
    d_l1: Tensor,
    needs_input_grad: bool,
    needs_weight_grads: bool,
    fp8: Fp8Operands | None = None,
) -> tuple[Tensor | None, FfnWeights | None]:
    """Return the gradients of x and of the weights, as `Backend.backward` describes."""
    saved_count, saved_coordinates, saved_values = saved
    count = int(saved_count)
    if count <= len(saved_values):
        token, neuron = saved_coordinates[:, :count].long()
        pattern = _CsrPattern(token, neuron, (len(x), len(weights.gate)))
        values = saved_values[:count]
    else:
        pattern, values = _compute_nonzeros(x, weights, fp8)
    values = _upcast(values, x.dtype)
    dy = _upcast(dy, x.dtype)

    # h reaches the loss through y and through Σ|h|.
    h = _hidden(values, squared)
    dh_from_l1 = d_l1 * h.sign()
    if token_mask is not None:
        dh_from_l1 = torch.where(token_mask[pattern.row], dh_from_l1, 0)
    dh = pattern.sddmm(dy, _upcast(weights.down.T, x.dtype)) + dh_from_l1

    # Activation derivative: g is positive at every entry, so ReLU's is 1, and its square's is 2g.
    g = values[:, 0]
    dg = dh * (2 * g) if squared else dh
    if weights.up is not None:
        dg = dg * values[:, 1]
        du = dh * (g * g if squared else g)

    dx = None
    if needs_input_grad:
        dx = pattern.spmm(dg, _upcast(weights.gate, x.dtype))
        if weights.up is not None:
            dx += pattern.spmm(du, _upcast(weights.up, x.dtype))
        dx = dx.to(x.dtype)
    if not needs_weight_grads:
        return dx, None

    by_neuron, order = pattern.transpose()
    inputs = _upcast(x, x.dtype)
    ones = dy.new_ones(len(x), 1)  # a bias is a weight whose input is always one

    def gradient(parameter: Tensor, entries: Tensor, dense: Tensor) -> Tensor:
        """Return entriesᵀ dense, in the shape and dtype of `parameter`."""
        return by_neuron.spmm(entries[order], dense).view(parameter.shape).to(parameter.dtype)

    return dx, FfnWeights(
        gate=gradient(weights.gate, dg, inputs),
        up=None if weights.up is None else gradient(weights.up, du, inputs),
        down=gradient(weights.down.T, h, dy).T.contiguous(),
        gate_bias=None if weights.gate_bias is None else gradient(weights.gate_bias, dg, ones),
        up_bias=None if weights.up_bias is None else gradient(weights.up_bias, du, ones),
        down_bias=None if weights.down_bias is None else dy.sum(0).to(weights.down_bias.dtype),
    )

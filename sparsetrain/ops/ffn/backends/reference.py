"""The sparse block in plain torch, for CPUs and for whatever the kernels do not take.

It follows the kernels' plan: pack the gate as TwELL, touch only its entries, keep as many as fit
for backward, and recompute them otherwise.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.formats import TwELL
from sparsetrain.ops.dtypes import accumulator_dtype
from sparsetrain.ops.ffn.block import Block, kept_capacity


class _Pattern:
    """Where a [rows, columns] matrix is non-zero, ordered by row, and the products over those entries."""

    def __init__(self, row: Tensor, column: Tensor, shape: tuple[int, int]) -> None:
        self.row, self.column, self.shape = row, column, shape
        self.starts = F.pad(torch.bincount(row, minlength=shape[0]).cumsum(0), (1, 0))

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """left rightᵀ at the entries."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            zeros = left.new_zeros(len(self.row))
            where = torch.sparse_csr_tensor(
                self.starts, self.column, zeros, self.shape, check_invariants=False
            )
            return torch.sparse.sampled_addmm(where, left, right.T).values()

    def times(self, values: Tensor, matrix: Tensor) -> Tensor:
        """The matrix that holds `values` at the entries, times `matrix`."""
        return F.embedding_bag(
            self.column,
            matrix,
            self.starts,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )

    def transposed(self) -> tuple["_Pattern", Tensor]:
        """The transposed pattern, and the order in which it holds this one's entries."""
        order = self.column.argsort(stable=True)
        return _Pattern(self.column[order], self.row[order], self.shape[::-1]), order


def _widened(tensor: Tensor, x: Tensor) -> Tensor:
    """Round to x's dtype, as a dense product would, and then widen for summing."""
    return tensor.to(x.dtype).to(accumulator_dtype(x.dtype)).contiguous()


def _entries(x: Tensor, block: Block) -> tuple[_Pattern, Tensor]:
    """Return where the gate fires, and [entries, 1 or 2]: g there, and u if the block is gated."""
    bias = None if block.gate_bias is None else _widened(block.gate_bias, x)
    active = F.linear(_widened(x, x), _widened(block.gate, x), bias).to(x.dtype).relu_()
    token, neuron, g = TwELL.from_dense(active).entries()
    pattern = _Pattern(token, neuron, (len(x), len(block.gate)))
    if block.up is None:
        return pattern, g[:, None]
    u = pattern.sample(_widened(x, x), _widened(block.up, x))
    if block.up_bias is not None:
        u = u + block.up_bias[neuron]
    return pattern, torch.stack([g, u.to(x.dtype)], 1)


def empty_saved(x: Tensor, block: Block) -> list[Tensor]:
    """The number of entries, and room for their (token, neuron) and their values."""
    capacity = kept_capacity(x.shape[0], block.gate.shape[0])
    values = x.new_zeros(capacity, 1 if block.up is None else 2)
    return [x.new_zeros((), dtype=torch.int64), x.new_zeros(2, capacity, dtype=torch.int32), values]


def forward(
    x: Tensor, block: Block, counted: Tensor | None, saved: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    pattern, values = _entries(x, block)
    if saved:
        count, places, kept = saved
        count.fill_(len(values))
        if len(values) <= len(kept):
            places[:, : len(values)], kept[: len(values)] = (
                torch.stack([pattern.row, pattern.column]),
                values,
            )
    hidden = _widened(values, x).prod(1)
    y = pattern.times(hidden, _widened(block.down.T, x))
    if block.down_bias is not None:
        y += block.down_bias
    counts = slice(None) if counted is None else counted[pattern.row]
    firing = torch.bincount(pattern.column[counts], minlength=len(block.gate))
    return y.to(x.dtype), hidden[counts].abs().sum(), firing.int()


def backward(
    x: Tensor,
    block: Block,
    counted: Tensor | None,
    saved: list[Tensor],
    dy: Tensor,
    d_l1: Tensor,
    for_input: bool,
    for_block: bool,
) -> tuple[Tensor | None, Block | None]:
    count, places, kept = int(saved[0]), saved[1], saved[2]
    if count <= len(kept):
        token, neuron = places[:, :count].long()
        pattern, values = _Pattern(token, neuron, (len(x), len(block.gate))), kept[:count]
    else:
        pattern, values = _entries(x, block)
    values, dy = _widened(values, x), _widened(dy, x)
    hidden = values.prod(1)
    pull = d_l1 * hidden.sign()
    if counted is not None:
        pull = torch.where(counted[pattern.row], pull, 0)
    dh = pattern.sample(dy, _widened(block.down.T, x)) + pull
    dg, du = (dh, dh) if block.up is None else (dh * values[:, 1], dh * values[:, 0])

    dx = None
    if for_input:
        dx = pattern.times(dg, _widened(block.gate, x))
        if block.up is not None:
            dx += pattern.times(du, _widened(block.up, x))
        dx = dx.to(x.dtype)
    if not for_block:
        return dx, None

    by_neuron, order = pattern.transposed()
    inputs, ones = _widened(x, x), dy.new_ones(len(x), 1)

    def gradient(parameter: Tensor, entries: Tensor, source: Tensor) -> Tensor:
        return by_neuron.times(entries[order], source).view(parameter.shape).to(parameter.dtype)

    return dx, Block(
        gradient(block.gate, dg, inputs),
        None if block.up is None else gradient(block.up, du, inputs),
        gradient(block.down.T, hidden, dy).T.contiguous(),
        None if block.gate_bias is None else gradient(block.gate_bias, dg, ones),
        None if block.up_bias is None else gradient(block.up_bias, du, ones),
        None if block.down_bias is None else dy.sum(0).to(block.down_bias.dtype),
    )

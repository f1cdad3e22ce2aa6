"""A block's weights as the kernels read them, and their gradients as autograd wants them."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsetrain.kernels.ffn.transpose import transpose
from sparsetrain.ops import cast_cache
from sparsetrain.ops.ffn.block import Block

Columns = Callable[[Tensor, Tensor, list[Tensor], bool], None]
"""`union_columns`, from its argument x on."""


def inward_weights(block: Block, dtype: torch.dtype) -> list[Tensor]:
    """Gate, and up if there is one."""
    return [
        cast_cache.copy_of(weight, dtype) for weight in (block.gate, block.up) if weight is not None
    ]


def down_by_neuron(block: Block, dtype: torch.dtype) -> Tensor:
    """Ask for it just before its use, and it is still in L2."""
    return cast_cache.copy_of(block.down, dtype, transpose)


def block_gradients(x: Tensor, block: Block, dy: Tensor, columns: Columns) -> Block:
    weights = [weight for weight in block[:3] if weight is not None]
    dtype = x.dtype if all(weight.dtype == x.dtype for weight in weights) else torch.float32
    so_far = cast_cache.take_gradients(weights)
    inward = so_far[:-1] or [x.new_empty(block.gate.shape, dtype=dtype) for _ in weights[:-1]]
    d_down = torch.empty_like(inward[0])
    columns(x, dy, [*inward, d_down], bool(so_far))
    d_gate, d_up = (
        inward[0].to(block.gate.dtype),
        None if block.up is None else inward[1].to(block.up.dtype),
    )
    d_biases: list[Tensor | None] = [None] * 3
    if block.gate_bias is not None or block.up_bias is not None:
        ones, sums = (
            x.new_ones(len(x), 8),
            [x.new_empty(len(d_down), 8, dtype=torch.float32) for _ in weights],
        )
        columns(ones, ones, sums, False)
        for at, bias in enumerate(block[3:5]):
            d_biases[at] = None if bias is None else sums[at][:, 0].to(bias.dtype).contiguous()
    if block.down_bias is not None:
        d_biases[2] = dy.sum(0, dtype=torch.float32).to(block.down_bias.dtype)
    return Block(d_gate, d_up, transpose(d_down, block.down.dtype, *so_far[-1:]), *d_biases)

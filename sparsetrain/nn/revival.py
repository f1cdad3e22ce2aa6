"""Bring dead neurons back by drawing their gate rows anew."""

import torch
from torch import Tensor

from sparsetrain.nn.shards import inner_optimizer, shard_of, whole_shape
from sparsetrain.nn.sparse_ffn import SparseFFN
from sparsetrain.ops.dtypes import accumulator_dtype

_INIT_STD = 0.02


@torch.no_grad()
def revive(
    block: SparseFFN,
    dead: Tensor,
    strength: float,
    seed: int,
    optimizer: torch.optim.Optimizer | None,
) -> None:
    """Move the rows that `dead` marks `strength` of the way to fresh noise, and clear their optimizer state.

    A partial move, repeated while the neuron stays silent, stops once it just fires again. A whole
    new row would fire on half of all tokens. Equal seeds keep ranks equal.
    """
    gate = block._relu_proj
    generator = torch.Generator(dead.device).manual_seed(seed)
    fresh = torch.empty(
        whole_shape(gate.weight), dtype=accumulator_dtype(gate.weight.dtype), device=dead.device
    )
    rows = [(gate.weight, fresh.normal_(0.0, _INIT_STD, generator=generator), dead[:, None])]
    if gate.bias is not None:
        rows.append((gate.bias, fresh.new_zeros(len(dead)), dead))
    for parameter, goal, where in rows:
        shard = shard_of(parameter, optimizer)
        where, dtype = shard.take(where), shard.weights.dtype
        shard.weights.lerp_(shard.take(goal).to(dtype), where.to(dtype) * strength)
        for moment in shard.moments.values():
            moment.masked_fill_(where, 0)
        shard.publish()
    if clear_rows := getattr(
        inner_optimizer(optimizer), "_clear_rows", None
    ):  # Shampoo keeps moments by block
        clear_rows(gate.weight, dead)

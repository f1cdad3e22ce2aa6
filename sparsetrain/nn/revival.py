"""Revive an FFN's dead neurons by moving their gate rows toward a fresh random initialization."""

import torch
from torch import Tensor

from sparsetrain.nn.shards import full_shape, local_shard, optimizer_of, unwrap_optimizer
from sparsetrain.nn.sparse_ffn import SparseFFN
from sparsetrain.ops.dtypes import accumulator_dtype

_INIT_STD = 0.02


@torch.no_grad()
def revive(
    ffn: SparseFFN,
    dead: Tensor,
    strength: float,
    seed: int,
    *optimizers: torch.optim.Optimizer | None,
) -> None:
    """Move the dead neurons' gate rows toward fresh noise, and clear their optimizer state.

    A wholly new row would fire on half of all tokens. A partial move, repeated for as long as the
    neuron stays silent, stops as soon as the neuron just fires again.

    Args:
        ffn: The FFN whose gate is changed in place.
        dead: A bool mask [neurons] of the rows to move.
        strength: The fraction of the way to move, where 1 replaces the row.
        seed: The seed of the noise. All ranks must pass the same one, so that their weights agree.
        optimizers: The optimizers whose state is cleared, if there are any.
    """
    gate = ffn._relu_proj
    optimizer = optimizer_of(gate.weight, optimizers)
    generator = torch.Generator(dead.device).manual_seed(seed)
    noise = torch.empty(
        full_shape(gate.weight), dtype=accumulator_dtype(gate.weight.dtype), device=dead.device
    )
    noise.normal_(0.0, _INIT_STD, generator=generator)

    dead = ffn._layout.gate_outputs(dead)
    transposed = ffn._layout.transposed
    _move_toward(
        gate.weight, noise, dead[None] if transposed else dead[:, None], strength, optimizer
    )
    if gate.bias is not None:
        bias_optimizer = optimizer_of(gate.bias, optimizers)
        _move_toward(gate.bias, noise.new_zeros(len(dead)), dead, strength, bias_optimizer)

    # A `MatrixOptimizer` keeps a matrix's state in blocks, which it has to clear itself. This
    # package lies below `optim`, so it cannot test for the class.
    inner = unwrap_optimizer(optimizer)
    if hasattr(inner, "clear_rows"):
        inner.clear_rows(gate.weight, dead, transposed=transposed)


def _move_toward(
    parameter: Tensor,
    target: Tensor,
    mask: Tensor,
    strength: float,
    optimizer: torch.optim.Optimizer | None,
) -> None:
    """Move the masked elements of `parameter` toward `target`, and zero their moments."""
    shard = local_shard(parameter, optimizer)
    mask = shard.select(mask)
    dtype = shard.weights.dtype
    shard.weights.lerp_(shard.select(target).to(dtype), mask.to(dtype) * strength)
    for moment in shard.moments.values():
        moment.masked_fill_(mask, 0)
    shard.sync_to_model()

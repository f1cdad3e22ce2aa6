"""An estimate of each GPU's peak memory. As a rule it comes at the start of a run, while all blocks are dense."""

import math
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from sparsetrain.config.deepspeed_json import deepspeed_config, offloads
from sparsetrain.config.schema import Config
from sparsetrain.models.build import build_model, count_parameters
from sparsetrain.ops.linear_cross_entropy import LOGITS_PER_CHUNK
from sparsetrain.optim.blocks import deal
from sparsetrain.optim.groups import model_groups
from sparsetrain.optim.preconditioner import state_shapes
from sparsetrain.training.hardware import strategy_for

_SPARSE_SCRATCH = 24  # bytes for each token and neuron


class Memory(NamedTuple):
    """Bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    peak: float
    """The parts do not all exist at once."""


def _activations(
    config: Config, architecture: PreTrainedConfig, tokens: int, narrow: int, wide: int
) -> float:
    """What backward needs. `narrow` is the size of a product's numbers, and `wide` that of the residual stream's."""
    hidden, layers = architecture.hidden_size, architecture.num_hidden_layers
    head = getattr(architecture, "head_dim", None) or hidden // architecture.num_attention_heads
    attention = 2 * head * (architecture.num_attention_heads + architecture.num_key_value_heads)
    ffn = (3 if architecture.model_type != "arcee" else 1) * architecture.intermediate_size
    layer = 2 * hidden * wide + (2 * hidden + attention + ffn) * narrow
    kept = (
        layers * hidden * wide + layer if config.train.activation_checkpointing else layers * layer
    )
    kept += layer  # one layer's gradients, as backward passes through it
    if (
        config.model.ffn == "sparse"
    ):  # whose blocks keep less than dense ones, but take scratch in backward
        holding = 1 if config.train.activation_checkpointing else layers
        kept += max(
            _SPARSE_SCRATCH * architecture.intermediate_size - (holding + 1) * ffn * narrow, 0
        )
    loss = (
        2 * narrow * min(tokens * architecture.vocab_size, LOGITS_PER_CHUNK)
        + 4 * architecture.vocab_size * hidden
    )
    return float(tokens * (kept + hidden * (wide + 2 * narrow)) + loss)


class _Blocks(NamedTuple):
    weights: int = 0
    """How many Shampoo preconditions."""
    state: int = 0
    """Bytes, on the rank with the most."""
    scratch: int = 0
    """Bytes, while roots are taken or updates are sent."""


def _blocks(config: Config, architecture: PreTrainedConfig, ranks: int) -> _Blocks:
    if config.optim.name != "shampoo":
        return _Blocks()
    matrices = model_groups(build_model(architecture, False, torch.device("meta")))[0]["params"]
    numbers, scratch = [0] * ranks, 0
    for round_ in deal(matrices, config.optim.block_size, ranks):
        each = sum(map(math.prod, state_shapes(*round_.shape).values()))
        numbers = [
            before + each * len(batch)
            for before, batch in zip(numbers, round_.batches, strict=True)
        ]
        largest = max(map(len, round_.batches)) * max(round_.shape) ** 2
        scratch = max(scratch, largest * max(5, ranks + 2))
    return _Blocks(sum(matrix.numel() for matrix in matrices), 4 * max(numbers), 4 * scratch)


def estimate_memory(
    config: Config, architecture: PreTrainedConfig, ranks: int, precision: str
) -> Memory:
    settings, count = config.train, count_parameters(architecture)
    size, accumulation = settings.split(ranks)
    strategy, narrow, tokens = (
        strategy_for(settings, ranks),
        4 if precision == "fp32" else 2,
        size * config.data.seq_len,
    )
    blocks = _blocks(config, architecture, ranks)
    if not strategy.startswith("zero"):
        casts = 0 if precision == "fp32" or settings.activation_checkpointing else narrow * count
        activations = _activations(config, architecture, tokens, narrow, 4) + casts
        busy = activations + (4 * count if accumulation > 1 or strategy == "ddp" else 0)
        state = 8 * (count - blocks.weights) + blocks.state
        return Memory(
            4 * count,
            4 * count,
            state,
            activations,
            4 * count + state + max(busy, 4 * count + blocks.scratch),
        )
    zero, stage, share = (
        deepspeed_config(settings, precision, ranks),
        int(strategy[-1]),
        count / ranks,
    )
    on_host = offloads(zero, "optimizer")
    layer = count / architecture.num_hidden_layers
    weights = narrow * (
        count if stage < 3 else (0 if offloads(zero, "param") else share) + min(3 * layer, count)
    )
    summed = (4 if accumulation > 1 else narrow) * (
        count if stage == 1 else 0 if on_host else share
    )
    bucket = (
        narrow * float(zero["zero_optimization"]["reduce_bucket_size"]) * (2 if ranks > 1 else 1)
    )
    optimizer = 0 if on_host else 12 * share - 8 * blocks.weights / ranks + blocks.state
    activations = _activations(config, architecture, tokens, narrow, narrow)
    lasting = summed if accumulation > 1 or stage == 3 else 0
    stepping = summed + blocks.scratch + (0 if on_host else 4 * share + narrow * share)
    busiest = max(lasting + bucket + activations, stepping)
    # Every rank builds the whole model in fp32 before it is sharded.
    return Memory(
        weights,
        summed + bucket,
        optimizer,
        activations,
        max(weights + optimizer + busiest, 4 * count),
    )

"""`sparsetrain train --dry-run`: check a config, and estimate the peak memory of each GPU.

A dry run reads no text and writes nothing. Its config may be meant for another machine, with more
GPUs than this one.
"""

import copy
import dataclasses
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.config.deepspeed_json import deepspeed_config, offload_device, zero_stage
from sparsetrain.config.load import to_yaml
from sparsetrain.config.schema import Config, TrainSettings
from sparsetrain.data.corpus import find_sources
from sparsetrain.data.tokenizer import load_tokenizer
from sparsetrain.models.build import (
    attention_widths,
    build_model,
    count_parameters,
    ffn_shape,
    has_qk_norm,
)
from sparsetrain.models.families import LLAMA_LIKE_FAMILIES
from sparsetrain.ops.linear_cross_entropy import LOGITS_PER_CHUNK
from sparsetrain.optim.groups import model_param_groups
from sparsetrain.optim.matrix_optimizer import MatrixMemory
from sparsetrain.optim.registry import matrix_optimizer_class
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.display import describe_model, slicing_notes
from sparsetrain.training.distributed.cluster import planned_world_size
from sparsetrain.training.fused_layers import has_bf16_residual
from sparsetrain.training.hardware import choose_hardware, choose_strategy
from sparsetrain.training.inputs import RunInputs
from sparsetrain.training.zero.setup import check_deepspeed_config

_FP32_BYTES = 4
# AdamW keeps two fp32 moments for each weight.
_ADAMW_BYTES = 8
# The sparse FFN's backward pass takes this much scratch memory for each token and neuron.
_SPARSE_SCRATCH_BYTES = 24
# Between the passes it saves 6 bytes for each non-zero, with room for 1 neuron in 16.
_SPARSE_SAVED_BYTES = 6 / 16
# A run that needs more than the usual large GPU has is told how many of those it takes.
_LARGE_GPU_GB = 80
_GPU_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


def describe_run(config: Config) -> str:
    """Check `config`, and return it as a valid YAML file with the findings as closing comments."""
    settings = config.train
    world_size = planned_world_size(settings)
    gpu_count = torch.cuda.device_count()
    may_use_gpus = settings.accelerator != "cpu"

    hardware = choose_hardware(_on_cpu(settings) if may_use_gpus and not gpu_count else settings)
    precision = hardware.precision if settings.precision == "auto" else settings.precision
    check_deepspeed_config(config, hardware._replace(precision=precision), world_size)
    folder = RunFolder(config.run.dir)
    folder.resolve_revival(config)
    folder.check(config)
    inputs = RunInputs(config)
    find_sources(config.data, inputs.source_records())

    caveats = []
    vocab_size = None
    if config.data.tokenizer is not None and config.model.pretrained is None:
        try:
            vocab_size = len(load_tokenizer(config.data.tokenizer))
        except UserError as error:
            caveats.append(f"Counted with a vocabulary of {config.data.vocab_size}. {error}")
    if not config.data.paths:
        caveats.append("Training needs data.path.")
    if may_use_gpus and (settings.devices or 1) > gpu_count:
        caveats.append(f"This machine has {gpu_count or 'no'} GPU(s).")
    if may_use_gpus:
        caveats += slicing_notes(config)

    architecture = inputs.architecture(vocab_size)
    comments = [
        describe_model(config, architecture, world_size),
        *inputs.model_notes(architecture),
        _describe_memory(config, architecture, world_size, precision),
        *caveats,
    ]
    return to_yaml(config) + "\n".join(f"# {' '.join(text.splitlines())}" for text in comments)


def _on_cpu(settings: TrainSettings) -> TrainSettings:
    """Return a copy of GPU settings that a machine without a GPU accepts, in a GPU's precision."""
    # Cache DeepSpeed's JSON before copying, because a pipe cannot be read a second time.
    _ = settings.deepspeed_json
    cpu_settings = copy.copy(settings)
    cpu_settings.accelerator = "cpu"
    cpu_settings.precision = "bf16"
    return cpu_settings


def _describe_memory(
    config: Config, architecture: PreTrainedConfig, world_size: int, precision: str
) -> str:
    memory = estimate_memory(config, architecture, world_size, precision)
    breakdown = ", ".join(
        f"{name} {size / 2**30:.1f}" for name, size in memory._asdict().items() if name != "peak"
    )
    device = "rank" if config.train.accelerator == "cpu" else "GPU"
    strategy = choose_strategy(config.train, world_size)
    setup = "one device" if strategy == "single" else f"{strategy} on {world_size} rank(s)"
    formats = f"{precision} and FP8" if config.train.fp8 else precision
    description = (
        f"Estimated peak memory per {device}: {memory.peak / 2**30:.1f} GiB for {setup} in "
        f"{formats} ({breakdown})."
    )
    if device == "GPU" and memory.peak > _LARGE_GPU_GB * 1e9:
        description += " " + _describe_gpus_needed(config, architecture, precision)
    return description


def _describe_gpus_needed(config: Config, architecture: PreTrainedConfig, precision: str) -> str:
    """Say on how few large GPUs, as a power of two, the run fits under ZeRO-3."""
    sharded = copy.copy(config)
    sharded.train = dataclasses.replace(config.train, strategy="zero3", deepspeed=None)
    for gpu_count in _GPU_COUNTS:
        try:
            peak = estimate_memory(sharded, architecture, gpu_count, precision).peak
        except UserError:  # The batch cannot be divided among so many.
            break
        if peak <= _LARGE_GPU_GB * 1e9:
            return (
                f"With GPUs of {_LARGE_GPU_GB} GB, it needs {gpu_count} under "
                f"train.strategy=zero3, at {peak / 2**30:.1f} GiB each."
            )
    return (
        f"It does not fit GPUs of {_LARGE_GPU_GB} GB by sharding alone. "
        "Lower train.micro_batch_size, or set train.activation_checkpointing=true."
    )


class MemoryEstimate(NamedTuple):
    """The bytes that one device needs."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    peak: float
    """This is not the sum of the others, because they do not all exist at the same time."""


def estimate_memory(
    config: Config, architecture: PreTrainedConfig, world_size: int, precision: str
) -> MemoryEstimate:
    """Estimate one device's memory at the start of a run.

    That is usually when the peak comes, because all FFNs are still on the dense path. If that path
    is recomputed, the estimate covers the sparse steps too, which then need more.
    """
    if zero_stage(config.train):
        return _estimate_with_zero(config, architecture, world_size, precision)
    return _estimate_without_zero(config, architecture, world_size, precision)


def _estimate_without_zero(
    config: Config, architecture: PreTrainedConfig, world_size: int, precision: str
) -> MemoryEstimate:
    """Estimate for one process or DDP, which keep fp32 weights and compute under autocast."""
    settings = config.train
    micro_batches = settings.micro_batches(world_size)
    parameter_count = count_parameters(architecture)
    compute_bytes = _bytes_per_element(precision)
    matrix_count, matrix_memory = _matrix_optimizer_memory(config, architecture, world_size)

    weights = gradients = _FP32_BYTES * parameter_count
    optimizer = _ADAMW_BYTES * (parameter_count - matrix_count) + matrix_memory.state
    residual_bytes = compute_bytes if has_bf16_residual(architecture, precision) else _FP32_BYTES
    activations = _activation_bytes(
        config, architecture, micro_batches.size, compute_bytes, residual_bytes
    )
    if precision != "fp32" and not settings.activation_checkpointing:
        # Autocast's low-precision copies of the weights are saved for backward too.
        activations += compute_bytes * parameter_count
        if micro_batches.per_step == 1:
            activations -= compute_bytes * _recast_weight_count(config, architecture)
        # The sparse path keeps none, unless they are cached.
        if _recomputes_dense_path(config) and micro_batches.per_step == 1:
            activations -= compute_bytes * _ffn_weight_count(architecture)

    # Gradients coexist with all activations only if they accumulate, or live in DDP's buckets.
    during_backward = activations
    if micro_batches.per_step > 1 or choose_strategy(settings, world_size) == "ddp":
        during_backward += gradients
    during_step = gradients + matrix_memory.scratch
    peak = weights + optimizer + max(during_backward, during_step)
    return MemoryEstimate(weights, gradients, optimizer, activations, peak)


def _estimate_with_zero(
    config: Config, architecture: PreTrainedConfig, world_size: int, precision: str
) -> MemoryEstimate:
    """Estimate for ZeRO, whose model is in the compute dtype and whose optimizer is sharded."""
    micro_batches = config.train.micro_batches(world_size)
    accumulates = micro_batches.per_step > 1
    stage = zero_stage(config.train)
    ds_config = deepspeed_config(config.train, precision, world_size)
    offloads_optimizer = offload_device(ds_config, "optimizer") == "cpu"
    parameter_count = count_parameters(architecture)
    shard_count = parameter_count / world_size
    compute_bytes = _bytes_per_element(precision)
    matrix_count, matrix_memory = _matrix_optimizer_memory(config, architecture, world_size)

    weight_count: float = parameter_count
    if stage == 3:
        # Besides its shard, a rank holds about three gathered layers at a time.
        layer_count = parameter_count / architecture.num_hidden_layers
        weight_count = min(3 * layer_count, parameter_count)
        if offload_device(ds_config, "param") != "cpu":
            weight_count += shard_count
    weights = compute_bytes * weight_count

    gradient_count: float = parameter_count
    if stage > 1:
        gradient_count = 0 if offloads_optimizer else shard_count
    gradients = (_FP32_BYTES if accumulates else compute_bytes) * gradient_count
    # On several ranks, one bucket fills while another is being reduced.
    bucket_size = float(ds_config["zero_optimization"]["reduce_bucket_size"])
    buckets = compute_bytes * bucket_size * (2 if world_size > 1 else 1)

    optimizer: float = 0
    during_step = gradients + matrix_memory.scratch
    if not offloads_optimizer:
        master_weights = _FP32_BYTES * shard_count
        moments = _ADAMW_BYTES * (parameter_count - matrix_count) / world_size
        optimizer = master_weights + moments + matrix_memory.state
        # The step copies the shard's gradients into a flat fp32 buffer.
        during_step += _FP32_BYTES * shard_count

    activations = _activation_bytes(
        config, architecture, micro_batches.size, compute_bytes, residual_bytes=compute_bytes
    )
    during_backward = buckets + activations
    if accumulates or stage == 3:
        during_backward += gradients

    peak = weights + optimizer + max(during_backward, during_step)
    if stage < 3:
        # Every rank builds the whole model in fp32. Stage 3 builds one matrix at a time, and the
        # largest of them is no larger than what a step holds of it.
        peak = max(peak, _FP32_BYTES * parameter_count)
    return MemoryEstimate(weights, gradients + buckets, optimizer, activations, peak)


def _recomputes_dense_path(config: Config) -> bool:
    return config.model.ffn == "sparse" and config.train.recompute_dense_path


def _ffn_weight_count(architecture: PreTrainedConfig) -> int:
    neurons, gated = ffn_shape(architecture)
    per_layer = (3 if gated else 2) * neurons * architecture.hidden_size
    return int(per_layer * architecture.num_hidden_layers)


def _recast_weight_count(config: Config, architecture: PreTrainedConfig) -> int:
    """Return how many weights backward casts again, unless their casts are cached.

    These are q, k and v if they are stacked, and all FP8 weights. The cache holds an FP8 weight in
    two layouts, which take as much memory as one 16-bit cast.
    """
    queries, keys = attention_widths(architecture)
    per_feature = int(architecture.hidden_size * architecture.num_hidden_layers)
    if config.train.fp8:
        ffn_count = 0 if config.model.ffn == "sparse" else _ffn_weight_count(architecture)
        return 2 * (queries + keys) * per_feature + ffn_count
    is_stacked = architecture.model_type in LLAMA_LIKE_FAMILIES
    return (queries + 2 * keys) * per_feature if is_stacked else 0


def _bytes_per_element(precision: str) -> int:
    return _FP32_BYTES if precision == "fp32" else 2


def _matrix_optimizer_memory(
    config: Config, architecture: PreTrainedConfig, world_size: int
) -> tuple[int, MatrixMemory]:
    """Return how many weights get a matrix update instead of AdamW's, and the memory for that."""
    optimizer_class = matrix_optimizer_class(config.optim.name)
    if optimizer_class is None:
        return 0, MatrixMemory(state=0, scratch=0)
    model = build_model(architecture, False, torch.device("meta"))
    matrices = model_param_groups(model)[0]["params"]
    memory = optimizer_class.estimate_memory(matrices, config.optim, world_size)
    return sum(matrix.numel() for matrix in matrices), memory


def _activation_bytes(
    config: Config,
    architecture: PreTrainedConfig,
    micro_batch_size: int,
    compute_bytes: int,
    residual_bytes: int,
) -> float:
    """Estimate what one micro-batch saves for backward, and what backward then adds to it.

    `compute_bytes` is the element size of the matmuls, and `residual_bytes` that of the residual
    stream.
    """
    tokens = micro_batch_size * config.data.seq_len
    hidden = architecture.hidden_size
    layers = architecture.num_hidden_layers
    queries, keys = attention_widths(architecture)

    # For each token, a decoder layer saves the inputs and outputs of its two norms, attention's
    # queries, keys, values and output, and the FFN's hidden tensors. QK-norm saves its inputs too.
    attention_numel = (3 if has_qk_norm(architecture) else 2) * (queries + keys)
    neurons, gated = ffn_shape(architecture)
    hidden_tensors = 3 if gated else 1
    ffn_numel = hidden_tensors * neurons
    layer_bytes = 2 * hidden * residual_bytes
    layer_bytes += (2 * hidden + attention_numel + ffn_numel) * compute_bytes
    if config.train.fp8:
        # An FP8 layer saves its input in one byte. Attention needs its output in 16 bits as well.
        layer_bytes += queries - hidden * (compute_bytes - 1)
        if config.model.ffn != "sparse":
            layer_bytes -= hidden * (compute_bytes - 1)
            # Without a gate, the activation's backward needs its 16-bit input too.
            layer_bytes += neurons * (1 - compute_bytes if gated else 1)

    if config.train.activation_checkpointing:
        # Every layer saves only its input, and one layer at a time is recomputed.
        saved_layers = 1
        per_token = layers * hidden * residual_bytes + layer_bytes
    else:
        saved_layers = layers
        per_token = layers * layer_bytes
        if _recomputes_dense_path(config):
            # One FFN's hidden tensors exist at a time. On the sparse path, every layer saves its
            # non-zeros.
            saved_layers = 1
            per_token -= (layers - 1) * ffn_numel * compute_bytes
            per_token += layers * int(_SPARSE_SAVED_BYTES * neurons)
            if config.train.fp8:
                per_token += layers * hidden  # It also saves the gate's input in FP8.
    # Backward also holds the gradients of one layer's activations.
    per_token += layer_bytes
    if config.model.ffn == "sparse" and not config.train._takes_slices:
        # A sparse FFN saves less than a dense one, but takes scratch memory in backward. The
        # scratch of a slice of the tokens fits in the dense FFN's place.
        dense_ffn_bytes = (saved_layers + 1) * ffn_numel * compute_bytes
        sparse_ffn_bytes = _SPARSE_SCRATCH_BYTES * neurons
        per_token += max(sparse_ffn_bytes - dense_ffn_bytes, 0)
    # The final norm has an input, an output and that output's gradient.
    per_token += hidden * (residual_bytes + 2 * compute_bytes)

    # The loss holds one chunk of logits and their gradient, and the head's gradient in fp32.
    logits = min(tokens * architecture.vocab_size, LOGITS_PER_CHUNK)
    loss_bytes = 2 * compute_bytes * logits + _FP32_BYTES * architecture.vocab_size * hidden
    return float(tokens * per_token + loss_bytes)

"""Resolve the `train` keys that depend on the machine: device, precision, compilation, strategy."""

import contextlib
from typing import Literal, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsetrain.common.devices import device_name, explain_out_of_memory, has_fp8
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import SINGLE_PROCESS, Ranks
from sparsetrain.config.deepspeed_json import zero_stage
from sparsetrain.config.schema import TrainSettings
from sparsetrain.training.distributed.cluster import slurm_binds_gpus, slurm_job_id

_LightningPrecision = Literal["bf16-mixed", "16-mixed", "32-true"]
_LIGHTNING_PRECISIONS: dict[str, _LightningPrecision] = {
    "bf16": "bf16-mixed",
    "fp16": "16-mixed",
    "fp32": "32-true",
}
_ATTENTION_BACKENDS_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Hardware(NamedTuple):
    """Where and how one rank computes, with every `auto` resolved."""

    device: torch.device
    precision: str
    """`bf16`, `fp16` or `fp32`."""
    compile: bool
    strategy: str
    """`single`, `ddp`, `zero1`, `zero2` or `zero3`."""
    ranks: Ranks

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage, or 0 without ZeRO."""
        return int(self.strategy[-1]) if self.strategy.startswith("zero") else 0

    @property
    def allows_fused_adamw(self) -> bool:
        """False under torch's fp16 scaler, where fused AdamW would unscale only after clipping."""
        return self.precision != "fp16" or self.zero_stage > 0

    @property
    def lightning_precision(self) -> _LightningPrecision:
        return _LIGHTNING_PRECISIONS[self.precision]

    def process_group(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which torch's process group is open, if the strategy needs one."""
        if self.strategy == "single":
            return contextlib.nullcontext()
        return self.ranks.process_group(self.device)


def choose_hardware(settings: TrainSettings, ranks: Ranks = SINGLE_PROCESS) -> Hardware:
    """Return the hardware of one rank, or raise if this machine cannot run the settings."""
    use_gpu = settings.accelerator != "cpu" and torch.cuda.is_available()
    if settings.accelerator == "gpu" and not use_gpu:
        raise UserError("train.accelerator=gpu, but torch finds no CUDA device.")
    precision = _choose_precision(settings.precision, use_gpu)
    device = _choose_gpu(ranks) if use_gpu else torch.device("cpu")
    if settings.fp8 and use_gpu:
        _check_fp8_gpu(device)
    return Hardware(
        device=device,
        precision=precision,
        compile=use_gpu if settings.compile is None else settings.compile,
        strategy=choose_strategy(settings, ranks.size),
        ranks=ranks,
    )


def choose_strategy(settings: TrainSettings, world_size: int) -> str:
    """Return `single`, `ddp`, `zero1`, `zero2` or `zero3`."""
    if stage := zero_stage(settings):
        return f"zero{stage}"
    return "ddp" if world_size > 1 or settings.strategy == "ddp" else "single"


def _choose_precision(requested: str, use_gpu: bool) -> str:
    if requested == "fp16" and not use_gpu:
        raise UserError("train.precision=fp16 needs a GPU. On a CPU, use fp32 or bf16.")
    if requested != "auto":
        return requested
    if not use_gpu:
        return "fp32"
    # GPUs have had bf16 since Ampere, which is compute capability 8.
    major, _ = torch.cuda.get_device_capability()
    return "bf16" if major >= 8 else "fp16"


def _choose_gpu(ranks: Ranks) -> torch.device:
    gpu_count = torch.cuda.device_count()
    # When srun binds GPUs to tasks, each rank sees only its own GPU, as device 0.
    if gpu_count == 1 and slurm_binds_gpus() and ranks.init_method.startswith("tcp"):
        return torch.device("cuda", 0)
    if gpu_count < ranks.local_size:
        remedy = "Lower train.devices"
        if slurm_job_id():
            remedy = f"Ask SLURM for --gpus-per-node={ranks.local_size}"
        raise UserError(
            f"{ranks.local_size} ranks on this node need a GPU each, but torch finds {gpu_count}. "
            f"{remedy}, or set train.accelerator=cpu."
        )
    return torch.device("cuda", ranks.local_rank)


def _check_fp8_gpu(device: torch.device) -> None:
    if not has_fp8(device):
        raise UserError(
            "train.fp8 needs an NVIDIA GPU of compute capability 8.9 or more, such as an L40, an "
            f"H100 or a B200, and not the {device_name(device)}. Set train.fp8=false."
        )


def fastest_attention() -> contextlib.AbstractContextManager[None]:
    """Return a context in which attention runs on the fastest backend that supports it.

    It must span backward too, because activation checkpointing must recompute with the same kernel.
    """
    return sdpa_kernel(_ATTENTION_BACKENDS_FASTEST_FIRST, set_priority=True)


def out_of_memory_advice() -> contextlib.AbstractContextManager[None]:
    """Return a context that turns running out of memory into a `UserError` with keys to change."""
    return explain_out_of_memory(
        "Lower train.micro_batch_size, set train.recompute_dense_path=true or "
        "train.activation_checkpointing=true, shard over more GPUs with train.strategy, "
        "or choose a smaller model."
    )

"""The machine under a run: what `auto` means on it, its attention kernel, and running out of its memory."""

import contextlib
import os
from typing import Literal, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsetrain.common.devices import explaining_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import SINGLE_PROCESS, Ranks
from sparsetrain.config.deepspeed_json import zero_stage
from sparsetrain.config.schema import TrainSettings

_LIGHTNING: dict[str, Literal["bf16-mixed", "16-mixed", "32-true"]] = {
    "bf16": "bf16-mixed",
    "fp16": "16-mixed",
    "fp32": "32-true",
}
_FASTEST_ATTENTION_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Hardware(NamedTuple):
    device: torch.device
    precision: str
    compile: bool
    strategy: str
    """`single`, `ddp`, `zero1`, `zero2` or `zero3`."""
    ranks: Ranks

    @property
    def zero_stage(self) -> int:
        return int(self.strategy[-1]) if self.strategy.startswith("zero") else 0

    def process_group(self) -> contextlib.AbstractContextManager[None]:
        return (
            contextlib.nullcontext()
            if self.strategy == "single"
            else self.ranks.process_group(self.device)
        )

    @property
    def fused_optimizer(self) -> bool:
        """Under torch's fp16 scaler, a fused one would unscale the gradients only after they were clipped."""
        return self.precision != "fp16" or self.zero_stage > 0

    @property
    def lightning_precision(self) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
        return _LIGHTNING[self.precision]


def strategy_for(settings: TrainSettings, ranks: int) -> str:
    if stage := zero_stage(settings):
        return f"zero{stage}"
    return "ddp" if ranks > 1 or settings.strategy == "ddp" else "single"


def _gpu_of(ranks: Ranks) -> torch.device:
    count = torch.cuda.device_count()
    if (
        count == 1
        and {"SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK"} & set(os.environ)
        and ranks.init_method[:3] == "tcp"
    ):
        return torch.device("cuda", 0)  # each task sees only its own
    if count < ranks.local_size:
        raise UserError(
            f"{ranks.local_size} ranks on this node need a GPU each, but torch finds {count}. "
            "Lower train.devices, or set train.accelerator=cpu."
        )
    return torch.device("cuda", ranks.local_rank)


def choose_hardware(settings: TrainSettings, ranks: Ranks = SINGLE_PROCESS) -> Hardware:
    gpu = settings.accelerator != "cpu" and torch.cuda.is_available()
    if settings.accelerator == "gpu" and not gpu:
        raise UserError("train.accelerator=gpu, but torch finds no CUDA device.")
    precision = settings.precision
    if precision == "auto":
        precision = (
            "fp32" if not gpu else "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
        )
    if precision == "fp16" and not gpu:
        raise UserError("train.precision=fp16 needs a GPU. On a CPU, use fp32 or bf16.")
    device, compiles = _gpu_of(ranks) if gpu else torch.device("cpu"), settings.compile
    return Hardware(
        device,
        precision,
        gpu if compiles is None else compiles,
        strategy_for(settings, ranks.size),
        ranks,
    )


def fastest_attention() -> contextlib.AbstractContextManager[None]:
    """Must span backward too: activation checkpointing has to recompute with the same kernel."""
    return sdpa_kernel(_FASTEST_ATTENTION_FIRST, set_priority=True)


def explaining_memory_errors() -> contextlib.AbstractContextManager[None]:
    return explaining_out_of_memory(
        "Lower train.micro_batch_size, set train.activation_checkpointing=true, "
        "shard over more GPUs with train.strategy, or choose a smaller model."
    )

"""Every config key, with its type, default and range. docs/config.md explains them."""

import functools
import math
from dataclasses import dataclass, field, fields
from pathlib import Path

from sparsetrain.common.errors import UserError, one_of, require
from sparsetrain.common.files import user_path
from sparsetrain.common.json_files import read_json, without_repeats
from sparsetrain.data.settings import DataSettings
from sparsetrain.models.settings import ModelSettings
from sparsetrain.nn.settings import SparsitySettings
from sparsetrain.optim.settings import BLOCK_SIZE, DAMPING, ROOT_EVERY, check_settings


@dataclass(kw_only=True)
class RunSettings:
    dir: str = "runs/default"
    seed: int = 0
    log_every: int = 10
    save_every: int = 500
    keep_checkpoints: int = 2

    @property
    def folder(self) -> Path:
        return user_path(self.dir)

    def check(self) -> None:
        require(
            self,
            "run",
            dir=(bool(self.dir), "a folder"),
            seed=(0 <= self.seed < 2**32, "from 0 to 2³² - 1"),
            log_every=(self.log_every > 0, "positive"),
            save_every=(self.save_every > 0, "positive"),
            keep_checkpoints=(self.keep_checkpoints > 0, "positive"),
        )


@dataclass(kw_only=True)
class TrainSettings:
    steps: int = 1000
    batch_size: int = 8
    micro_batch_size: int | None = None
    clip: float = 1.0
    accelerator: str = "auto"
    strategy: str = "auto"
    devices: int | None = None
    nodes: int | None = None
    offload: bool = False
    deepspeed: str | None = None
    precision: str = "auto"
    compile: bool | None = None
    activation_checkpointing: bool = False
    validate_every: int = 500
    validation_sequences: int = 256

    @functools.cached_property
    def deepspeed_json(self) -> object:
        """Read once, so that every part of a run sees the same settings even if the file changes, or is a pipe."""
        try:
            return (
                None
                if self.deepspeed is None
                else read_json(user_path(self.deepspeed), 2**20, without_repeats)
            )
        except UserError as error:
            raise UserError(f"train.deepspeed: {error}") from error

    def split(self, ranks: int) -> tuple[int, int]:
        """Return the sequences in one rank's micro-batch, and its micro-batches in a step."""
        share, rest = divmod(self.batch_size, ranks)
        require(self, "train", batch_size=(not rest, f"a multiple of the {ranks} ranks"))
        size = min(self.micro_batch_size or share, share)
        whose = f"each rank's {share} sequences of " if ranks > 1 else ""
        require(
            self,
            "train",
            micro_batch_size=(
                not share % size,
                f"a divisor of {whose}train.batch_size={self.batch_size}",
            ),
        )
        return size, share // size

    def check(self) -> None:
        zero = self.strategy != "ddp"
        require(
            self,
            "train",
            steps=(self.steps > 0, "positive"),
            batch_size=(self.batch_size > 0, "positive"),
            micro_batch_size=(
                self.micro_batch_size is None or self.micro_batch_size > 0,
                "positive",
            ),
            strategy=one_of(self.strategy, ("auto", "ddp", "zero1", "zero2", "zero3")),
            devices=(self.devices is None or 0 < self.devices <= 256, "from 1 to 256"),
            nodes=(self.nodes is None or self.nodes > 0, "positive"),
            offload=(zero or not self.offload, "false under train.strategy=ddp"),
            deepspeed=(zero or self.deepspeed is None, "null under train.strategy=ddp"),
            clip=(0 <= self.clip < math.inf, "zero (off) or more"),
            accelerator=one_of(self.accelerator, ("auto", "cpu", "gpu")),
            precision=one_of(self.precision, ("auto", "bf16", "fp16", "fp32")),
            validate_every=(self.validate_every > 0, "positive"),
            validation_sequences=(self.validation_sequences > 0, "positive"),
        )
        self.split((self.devices or 1) * (self.nodes or 1))


@dataclass(kw_only=True)
class OptimSettings:
    name: str = "adamw"
    lr: float = 1e-3
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 0.1
    schedule: str = "cosine"
    warmup_steps: int = 100
    decay_fraction: float = 0.2
    final_lr_fraction: float = 0.1
    block_size: int = BLOCK_SIZE
    root_every: int = ROOT_EVERY
    damping: float = DAMPING

    def check(self) -> None:
        require(
            self,
            "optim",
            name=one_of(self.name, ("adamw", "shampoo")),
            schedule=one_of(self.schedule, ("cosine", "wsd")),
            warmup_steps=(self.warmup_steps >= 0, "zero or more"),
            decay_fraction=(0 <= self.decay_fraction <= 1, "from 0 to 1"),
            final_lr_fraction=(0 <= self.final_lr_fraction <= 1, "from 0 to 1"),
        )
        check_settings(self, "optim")


@dataclass(kw_only=True)
class WandbSettings:
    mode: str = "auto"
    project: str = "sparsetrain"
    entity: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)

    def check(self) -> None:
        plain = 0 < len(self.project) <= 128 and not set(self.project) & set("/\\#?%:")
        require(
            self,
            "wandb",
            mode=one_of(self.mode, ("auto", "online", "offline", "disabled")),
            project=(plain, "1 to 128 characters, none of them / \\ # ? % :"),
            tags=(all(0 < len(tag) <= 64 for tag in self.tags), "of 1 to 64 characters each"),
        )


@dataclass(kw_only=True)
class Config:
    run: RunSettings = field(default_factory=RunSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    sparsity: SparsitySettings = field(default_factory=SparsitySettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def check(self) -> None:
        for section in fields(self):
            getattr(self, section.name).check()
        if (
            self.model.ffn == "sparse"
            and self.model.config is None
            and self.model.pretrained is None
        ):
            self.sparsity.check_width(self.model.intermediate_size)
        if self.optim.name == "shampoo":
            rule = "false under optim.name=shampoo, whose matrix products belong on the device"
            require(self.train, "train", offload=(not self.train.offload, rule))
        changes = self.model.pretrained is not None and self.model.ffn == "sparse"
        rule = "null, unless model.ffn=sparse starts from a SiLU model in model.pretrained"
        require(
            self.sparsity,
            "sparsity",
            relu_steps=(changes or self.sparsity.relu_steps is None, rule),
        )

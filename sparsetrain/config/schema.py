"""Every config key, with its type, default and range. docs/reference/config.md explains them.

The sections `model`, `data`, `optim` and `sparsity` are defined in the settings.py of the package
that reads them. Each section's `check` raises a `UserError` for the first key that is out of range.
Nothing here imports torch.
"""

import functools
import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from sparsetrain.common.errors import UserError, one_of, require
from sparsetrain.common.files import user_path
from sparsetrain.common.json_files import read_json, reject_duplicate_keys
from sparsetrain.data.settings import DataSettings
from sparsetrain.models.settings import ModelSettings
from sparsetrain.nn.settings import SparsitySettings
from sparsetrain.optim.registry import is_matrix_optimizer
from sparsetrain.optim.settings import OptimSettings

_MAX_DEEPSPEED_JSON_CHARACTERS = 2**20


@dataclass(kw_only=True)
class RunSettings:
    """Where a run's results go, and how often it logs and saves."""

    dir: str = "runs/default"
    branch_from: str | None = None
    seed: int = 0
    log_every: int = 10
    save_every: int = 500
    keep_checkpoints: int = 2
    keep_every: int | None = None
    keep_steps: list[int] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return user_path(self.dir)

    def keeps(self, step: int) -> bool:
        """Return whether `step` is saved, and its checkpoint never deleted."""
        return step in self.keep_steps or bool(self.keep_every and step % self.keep_every == 0)

    def check(self) -> None:
        require(
            self,
            "run",
            dir=(bool(self.dir), "a folder"),
            branch_from=(self.branch_from != "", "a run or a checkpoint"),
            seed=(0 <= self.seed < 2**32, "from 0 to 2³² - 1"),
            log_every=(self.log_every > 0, "positive"),
            save_every=(self.save_every > 0, "positive"),
            keep_checkpoints=(self.keep_checkpoints > 0, "positive"),
            keep_every=(self.keep_every is None or self.keep_every > 0, "positive"),
            keep_steps=(all(step > 0 for step in self.keep_steps), "positive"),
        )


class MicroBatches(NamedTuple):
    """How one rank works through its share of a step's batch."""

    size: int
    """The sequences in one forward pass."""
    per_step: int
    """The number of gradient accumulation steps."""


@dataclass(kw_only=True)
class TrainSettings:
    """The length of a run, its batches, and the devices and strategy that it runs on."""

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
    fp8: bool = False
    compile: bool | None = None
    activation_checkpointing: bool = False
    slice_sparse_path: bool = True
    recompute_dense_path: bool = False

    validate_every: int = 500
    validation_sequences: int = 256

    @property
    def _takes_slices(self) -> bool:
        """Whether the sparse path runs on slices of a micro-batch. For the package's own use."""
        return self.activation_checkpointing and self.slice_sparse_path

    @functools.cached_property
    def deepspeed_json(self) -> object:
        """The parsed file that `deepspeed` names, or None.

        It is read once, so that every part of a run sees the same settings even if the file changes
        or is a pipe.
        """
        if self.deepspeed is None:
            return None
        try:
            path = user_path(self.deepspeed)
            return read_json(path, _MAX_DEEPSPEED_JSON_CHARACTERS, reject_duplicate_keys)
        except UserError as error:
            raise UserError(f"train.deepspeed: {error}") from error

    def micro_batches(self, world_size: int) -> MicroBatches:
        """Divide a step's batch among `world_size` ranks. Raise if it does not divide evenly."""
        per_rank, remainder = divmod(self.batch_size, world_size)
        require(self, "train", batch_size=(remainder == 0, f"a multiple of the {world_size} ranks"))

        size = min(self.micro_batch_size or per_rank, per_rank)
        batch = f"train.batch_size={self.batch_size}"
        if world_size > 1:
            batch = f"each rank's {per_rank} sequences of {batch}"
        require(self, "train", micro_batch_size=(per_rank % size == 0, f"a divisor of {batch}"))
        return MicroBatches(size, per_step=per_rank // size)

    def check(self) -> None:
        allows_zero = self.strategy != "ddp"
        valid_micro_batch = self.micro_batch_size is None or self.micro_batch_size > 0
        require(
            self,
            "train",
            steps=(self.steps > 0, "positive"),
            batch_size=(self.batch_size > 0, "positive"),
            micro_batch_size=(valid_micro_batch, "positive"),
            strategy=one_of(self.strategy, ("auto", "ddp", "zero1", "zero2", "zero3")),
            devices=(self.devices is None or 0 < self.devices <= 256, "from 1 to 256"),
            nodes=(self.nodes is None or self.nodes > 0, "positive"),
            offload=(allows_zero or not self.offload, "false under train.strategy=ddp"),
            deepspeed=(allows_zero or self.deepspeed is None, "null under train.strategy=ddp"),
            clip=(0 <= self.clip < math.inf, "zero (off) or more"),
            accelerator=one_of(self.accelerator, ("auto", "cpu", "gpu")),
            precision=one_of(self.precision, ("auto", "bf16", "fp16", "fp32")),
            validate_every=(self.validate_every > 0, "positive"),
            validation_sequences=(self.validation_sequences > 0, "positive"),
        )
        # This raises if the batch cannot be divided among the ranks.
        self.micro_batches((self.devices or 1) * (self.nodes or 1))


@dataclass(kw_only=True)
class WandbSettings:
    """Whether and where a run logs to Weights & Biases."""

    mode: str = "auto"
    # This variable is read here, so that a resumed run tells if it moves to another project.
    project: str = field(default_factory=lambda: os.environ.get("WANDB_PROJECT") or "sparsetrain")
    entity: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    group: str | None = None
    job_type: str | None = None
    samples: int = 0
    artifact: bool = False

    def check(self) -> None:
        valid_project = 0 < len(self.project) <= 128 and set(self.project).isdisjoint("/\\#?%:")
        require(
            self,
            "wandb",
            mode=one_of(self.mode, ("auto", "online", "offline", "disabled")),
            project=(valid_project, "1 to 128 characters, none of them / \\ # ? % :"),
            tags=(all(0 < len(tag) <= 64 for tag in self.tags), "of 1 to 64 characters each"),
            samples=(0 <= self.samples <= 64, "from 0 to 64"),
        )


@dataclass(kw_only=True)
class Config:
    """The whole config of a training run."""

    run: RunSettings = field(default_factory=RunSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    sparsity: SparsitySettings = field(default_factory=SparsitySettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def check(self) -> None:
        """Check each section, and then the rules that span sections."""
        for section in fields(self):
            getattr(self, section.name).check()

        is_sparse = self.model.ffn == "sparse"
        # If the FFN's width comes from a file, it is checked once that file has been read.
        if is_sparse and self.model.config is None and self.model.pretrained is None:
            self.sparsity.check_width(self.model.intermediate_size)

        if self.run.branch_from is None:
            rule = "cosine or wsd, unless run.branch_from names a checkpoint to cool down"
            require(self.optim, "optim", schedule=(self.optim.schedule != "cooldown", rule))

        if is_matrix_optimizer(self.optim.name):
            rule = f"false under optim.name={self.optim.name}, whose matmuls belong on the device"
            require(self.train, "train", offload=(not self.train.offload, rule))

        if not (is_sparse and self.model.pretrained is not None):
            rule = "null, unless model.ffn=sparse starts from a SiLU model in model.pretrained"
            require(self.sparsity, "sparsity", relu_steps=(self.sparsity.relu_steps is None, rule))

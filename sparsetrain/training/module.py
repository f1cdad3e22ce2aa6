"""The LightningModule: a causal language model, its loss, its optimizer and its batches."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset
from transformers import PreTrainedConfig

from sparsetrain.common.ranks import Ranks
from sparsetrain.config.schema import Config
from sparsetrain.data.mixture import Mixture
from sparsetrain.models.build import build_model
from sparsetrain.nn.cast_cache import enable_cast_cache
from sparsetrain.ops import cast_cache
from sparsetrain.ops.linear_cross_entropy import linear_cross_entropy
from sparsetrain.training.hardware import Hardware, explaining_memory_errors
from sparsetrain.training.optimizer import build_optimizer, changeable_options, lr_factor

Batch = dict[str, Tensor]


class _Batches(IterableDataset[Batch]):
    """The ranks take turns, a micro-batch each. So a step reads the same sequences on any number of them."""

    def __init__(self, mixture: Mixture, start: int, size: int, ranks: Ranks) -> None:
        self._mixture, self._size = mixture, size
        self._first, self._stride = start + ranks.rank * size, ranks.size * size

    def __iter__(self) -> Iterator[Batch]:
        for position in itertools.count(self._first, self._stride):
            yield self._mixture.batch(range(position, position + self._size))


class LanguageModel(LightningModule):
    """Sparse and dense models differ only in their FFN modules. The L1 term is `SparsityControl`'s."""

    def __init__(
        self, config: Config, architecture: PreTrainedConfig, data: Mixture, hardware: Hardware
    ) -> None:
        super().__init__()
        self._config, self._data, self._hardware = config, data, hardware
        torch.manual_seed(config.run.seed)
        with explaining_memory_errors():
            self.model: Any = build_model(
                architecture, config.model.ffn == "sparse", hardware.device
            )
        if not hardware.ranks.is_rank_zero:  # the same weights, but dropout of its own
            torch.manual_seed(hash((config.run.seed, hardware.ranks.rank)) % 2**32)
        if config.model.ffn == "sparse" and config.sparsity.relu_steps is not None:
            for layer in self.model.model.layers:
                layer.mlp.start_from_silu()
        # ZeRO's weights are 16-bit already, and whoever recomputes activations has no memory to spare.
        casts = (
            hardware.precision != "fp32"
            and not hardware.zero_stage
            and not config.train.activation_checkpointing
        )
        holds = casts and config.train.split(hardware.ranks.size)[1] > 1
        self._held = enable_cast_cache(self.model.model.layers) if holds else []
        if hardware.compile:
            # Block by block: all layers share one graph for each path, so depth costs no compile time.
            # ZeRO-3's hooks lie around `forward`, and so stay outside.
            for part in (*self.model.model.layers, self.model.model.norm):
                part.forward = torch.compile(part.forward, dynamic=False)
        # Around the compiled graph. That of `transformers` would lie inside it, and keep it from compiling.
        for layer in self.model.model.layers if config.train.activation_checkpointing else ():
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.model.model(input_ids=batch["input_ids"], use_cache=False).last_hidden_state
        head = self.model.lm_head.weight
        return linear_cross_entropy(hidden, head, batch["labels"], compiled=self._hardware.compile)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.forward(batch)  # under ZeRO this module's hooks have run already

    def train_dataloader(self) -> DataLoader[Batch]:
        settings, ranks = self._config.train, self._hardware.ranks
        start = self.trainer.global_step * settings.batch_size
        batches = _Batches(self._data, start, settings.split(ranks.size)[0], ranks)
        # Its own generator, or making the loader would move torch's random state.
        return DataLoader(
            batches, None, pin_memory=self.device.type == "cuda", generator=torch.Generator()
        )

    def configure_optimizers(self) -> Any:
        return build_optimizer(self.model, self._config.optim, self._hardware)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for group in checkpoint["optimizer_states"][0]["param_groups"]:
            group.update(changeable_options(self._config.optim, self._hardware))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """The schedule is a function of the step, with no state of its own to save."""
        settings = self._config.optim
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = settings.lr * lr_factor(
                settings, self._config.train.steps, self.global_step
            )
        if self._held:
            cast_cache.hold(self._held)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        cast_cache.release()

    def configure_gradient_clipping(
        self, optimizer: torch.optim.Optimizer, *_: Any, **__: Any
    ) -> None:
        """Lightning's own refuses a fused optimizer under any autocast. DeepSpeed clips by itself."""
        clip = self._config.train.clip
        if not clip or self._hardware.zero_stage:
            return
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in self.parameters() if p.grad is not None]
        )
        if optimizer.defaults.get(
            "fused"
        ):  # it divides as it reads, which saves a pass over the gradients
            optimizer.grad_scale = ((norm + 1e-6) / clip).clamp(min=1)  # type: ignore[attr-defined]
        else:
            torch.nn.utils.clip_grads_with_norm_(self.parameters(), clip, norm)

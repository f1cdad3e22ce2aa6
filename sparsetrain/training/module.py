"""The LightningModule: a causal language model with its loss, batches, optimizer and schedule."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset
from transformers import PreTrainedConfig

from sparsetrain.common.ranks import Ranks
from sparsetrain.compat import torch_internals
from sparsetrain.config.schema import Config
from sparsetrain.data.mixture import Mixture
from sparsetrain.models.activation import starting_activation
from sparsetrain.models.build import build_model
from sparsetrain.models.deferred_weights import DeferredWeights
from sparsetrain.models.document_attention import DocumentMasks
from sparsetrain.models.families import decoder_layers, decoder_of, logit_transform, outer_norms
from sparsetrain.nn.cast_cache import enable_cast_cache
from sparsetrain.nn.sparse_ffn import find_sparse_ffns
from sparsetrain.ops import cast_cache
from sparsetrain.ops.linear_cross_entropy import linear_cross_entropy
from sparsetrain.optim.registry import matrix_optimizer_class
from sparsetrain.optim.settings import OptimSettings
from sparsetrain.training.fp8 import enable_fp8
from sparsetrain.training.fused_layers import fuse_layers
from sparsetrain.training.hardware import Hardware, out_of_memory_advice
from sparsetrain.training.schedule import Schedule
from sparsetrain.training.zero.optimizer import zero_optimizer_class

TokenBatch = dict[str, Tensor]
"""`input_ids`, `labels`, and `position_ids` if documents are masked, each [sequences, seq_len]."""

# In this many slices of the tokens, a sparse FFN needs no more memory than a dense one.
_GATED_FFN_SLICES = 4
_UNGATED_FFN_SLICES = 6


class LanguageModel(LightningModule):
    """A `transformers` causal language model that trains on the next-token cross-entropy.

    Sparse and dense models differ only in their FFN modules. The L1 term of a sparse model is added
    by the `SparsityControl` callback.

    Args:
        config: The run's config.
        architecture: The `transformers` config of the model, which starts with random weights.
        data: The training sequences.
        hardware: The device, the precision and the strategy.
        deferred_weights: If it is given, the model's matrices do not exist until ZeRO-3's strategy
            takes them from it.
    """

    def __init__(
        self,
        config: Config,
        architecture: PreTrainedConfig,
        data: Mixture,
        hardware: Hardware,
        deferred_weights: DeferredWeights | None = None,
    ) -> None:
        super().__init__()
        self.deferred_weights = deferred_weights
        self._config = config
        self._data = data
        self._hardware = hardware
        self._logit_transform = logit_transform(architecture)
        self._schedule = Schedule(config.optim, config.train.steps)
        is_sparse = config.model.ffn == "sparse"

        # All ranks draw the same initial weights, and then each gets its own seed for dropout.
        torch.manual_seed(config.run.seed)
        with out_of_memory_advice():
            self.model: Any = build_model(
                architecture, is_sparse, hardware.device, deferred_weights
            )
        if not hardware.ranks.is_rank_zero:
            torch.manual_seed(hash((config.run.seed, hardware.ranks.rank)) % 2**32)

        self._masks = None
        if config.data.mask_documents:
            self._masks = DocumentMasks(self.model, hardware.device)
        layers = decoder_layers(self.model)
        if is_sparse and config.sparsity.relu_steps is not None:
            for ffn in find_sparse_ffns(layers):
                ffn._start_from(starting_activation(architecture))
        for ffn in find_sparse_ffns(layers):
            ffn._recomputes = config.train.recompute_dense_path
            # Checkpointing leaves no saved activations whose memory the scratch could take.
            if config.train._takes_slices:
                gated = ffn._projections()[0] is not None
                ffn._slices = _GATED_FFN_SLICES if gated else _UNGATED_FFN_SLICES
        self._cached_weights: list[Tensor] = []
        self._speed_up_layers(layers)

        # Layers are compiled one by one. They share one graph for each FFN path, so depth costs no
        # compile time. ZeRO-3's hooks run around `forward`, and so stay outside the graphs.
        if hardware.compile:
            for module in (*layers, *outer_norms(self.model)):
                module.forward = torch.compile(module.forward, dynamic=False)
        # Checkpointing wraps the compiled graph. The checkpointing of `transformers` would lie
        # inside the graph and keep it from compiling.
        if config.train.activation_checkpointing:
            for layer in layers:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def _speed_up_layers(self, layers: nn.Module) -> None:
        """Fuse the layers, cache casts and turn on FP8. A benchmark's baseline overrides this."""
        fuse_layers(self.model, self._hardware.device)
        if self._should_cache_casts():
            head = self.model.get_output_embeddings()
            self._cached_weights = [*enable_cast_cache(layers), head.weight]
        if self._config.train.fp8:
            enable_fp8(self.model)

    def load_weights(self, state: Mapping[str, Tensor]) -> None:
        """Replace the initial weights with a state dict of the `transformers` model."""
        if self.deferred_weights is None:
            self.model.load_state_dict(state)
        else:
            self.deferred_weights.load_state_dict(self.model, state)

    def _should_cache_casts(self) -> bool:
        """Return whether to cast the weights once a step, and not for each micro-batch."""
        settings = self._config.train
        hardware = self._hardware
        # ZeRO's weights are in low precision already, and a run that recomputes its activations has
        # no memory to spare.
        if hardware.precision == "fp32" or hardware.zero_stage or settings.activation_checkpointing:
            return False
        return settings.micro_batches(hardware.ranks.size).per_step > 1

    def forward(self, batch: TokenBatch) -> Tensor:
        """Return the mean cross-entropy of a batch, without holding all its logits at once."""
        decoder = decoder_of(self.model)
        masks = {} if self._masks is None else self._masks.inputs(batch["position_ids"])
        hidden = decoder(input_ids=batch["input_ids"], use_cache=False, **masks).last_hidden_state
        scale, softcap = self._logit_transform
        return linear_cross_entropy(
            hidden if scale == 1 else hidden * scale,
            self.model.get_output_embeddings().weight,
            batch["labels"],
            softcap=softcap,
            compiled=self._hardware.compile,
        )

    def training_step(self, batch: TokenBatch, batch_idx: int) -> Tensor:
        # `self(batch)` would run this module's hooks, which ZeRO has already run for this batch.
        return self.forward(batch)

    def train_dataloader(self) -> DataLoader[TokenBatch]:
        settings = self._config.train
        ranks = self._hardware.ranks
        dataset = _MicroBatchStream(
            self._data,
            start=self.trainer.global_step * settings.batch_size,
            micro_batch_size=settings.micro_batches(ranks.size).size,
            ranks=ranks,
        )
        return DataLoader(
            dataset,
            batch_size=None,
            pin_memory=self.device.type == "cuda",
            # Without a generator of its own, the loader would advance torch's random state.
            generator=torch.Generator(),
        )

    def configure_optimizers(self) -> Any:
        return build_optimizer(self.model, self._config.optim, self._hardware)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._schedule.save(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._schedule.load(checkpoint)
        for group in checkpoint["optimizer_states"][0]["param_groups"]:
            group.update(_changeable_options(self._config.optim, self._hardware))

    def on_train_batch_start(self, batch: TokenBatch, batch_idx: int) -> None:
        lr = self._schedule.rate(self.global_step + 1)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = lr
        # Lightning would keep the last step's gradients until forward has made all activations.
        if not self._hardware.zero_stage and batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.trainer.optimizers[0].zero_grad()
        if self._cached_weights:
            cast_cache.start_caching(self._cached_weights)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        cast_cache.stop_caching()

    def on_train_end(self) -> None:
        # Lightning is about to copy all that is left on the GPU to the host, on every rank.
        if not self._hardware.zero_stage:
            self.zero_grad()
            self.trainer.optimizers[0].state.clear()

    def configure_gradient_clipping(
        self, optimizer: torch.optim.Optimizer, *_: Any, **__: Any
    ) -> None:
        """Clip the gradients' total norm to `train.clip`. DeepSpeed does that by itself.

        Lightning's own clipping refuses a fused optimizer under any autocast.
        """
        max_norm = self._config.train.clip
        if not max_norm or self._hardware.zero_stage:
            return
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if optimizer.defaults.get("fused"):
            # The fused kernel divides each gradient as it reads it, which saves a pass over
            # the gradients.
            scale = ((norm + 1e-6) / max_norm).clamp(min=1)
            torch_internals.set_gradient_divisor(optimizer, scale)
        else:
            torch.nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)


class _MicroBatchStream(IterableDataset[TokenBatch]):
    """One rank's endless stream of micro-batches, from sequence number `start` on.

    The ranks take the micro-batches in turn, so a step reads the same sequences on any number of
    ranks.
    """

    def __init__(self, mixture: Mixture, start: int, micro_batch_size: int, ranks: Ranks) -> None:
        self._mixture = mixture
        self._size = micro_batch_size
        self._first = start + ranks.rank * micro_batch_size
        self._stride = ranks.size * micro_batch_size

    def __iter__(self) -> Iterator[TokenBatch]:
        for position in itertools.count(self._first, self._stride):
            yield self._mixture.batch(range(position, position + self._size))


def build_optimizer(
    model: nn.Module, settings: OptimSettings, hardware: Hardware
) -> torch.optim.Optimizer:
    """Create the optimizer that `optim.name` chooses. Norms and biases get no weight decay."""
    beta1, beta2 = settings.betas
    options = _changeable_options(settings, hardware)
    optimizer_class = matrix_optimizer_class(settings.name)
    if optimizer_class is None:
        matrices = [p for p in model.parameters() if p.dim() >= 2]
        vectors = [p for p in model.parameters() if p.dim() < 2]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, settings.lr, (beta1, beta2), settings.eps, **options)

    options |= optimizer_class.fixed_options(settings)
    if hardware.zero_stage:
        optimizer_class = zero_optimizer_class(optimizer_class)
    return optimizer_class(
        model,
        lr=settings.lr,
        betas=(beta1, beta2),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        process_group=None if hardware.strategy == "single" else dist.group.WORLD,
        **options,
    )


def _changeable_options(settings: OptimSettings, hardware: Hardware) -> dict[str, Any]:
    """Return the optimizer's options that a resumed run does not take from its checkpoint."""
    optimizer_class = matrix_optimizer_class(settings.name)
    if optimizer_class is None:
        # None lets torch choose among its other implementations.
        return {"fused": True if hardware.allows_fused_adamw else None}
    return optimizer_class.changeable_options(settings, hardware.precision)

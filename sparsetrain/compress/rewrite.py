"""The way through a model that all its rewrites share: change a block, write it, and go on with what was written."""

import contextlib
import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from sparsetrain.common.console import Bar, progress
from sparsetrain.compress.calibration import Calibration, OnBatch
from sparsetrain.compress.evidence import Evidence, Shared
from sparsetrain.compress.job import Job
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.shards import Shards
from sparsetrain.compress.thresholder import Thresholder
from sparsetrain.models.thresholding import applying
from sparsetrain.models.thresholds import drop_thresholds, has_thresholds

log = logging.getLogger(__name__)

Notes = list[dict[str, Any]]
"""Each layer's report, as plain JSON."""


class Outcome(NamedTuple):
    notes: Notes
    written_bytes: int
    perplexity_before: float | None
    perplexity_after: float | None


class Rewrite(ABC):
    label: str
    """Of the progress bar."""

    def __init__(
        self,
        job: Job,
        blocks: Sequence[Sequence[Layer]],
        evidence: Evidence,
        thresholder: Thresholder | None = None,
    ) -> None:
        """A `thresholder` needs evidence that comes from calibration."""
        self.job, self.evidence, self.thresholder, self._blocks = job, evidence, thresholder, blocks
        self._shards = Shards(job.out, len(blocks))

    @abstractmethod
    def change(
        self, layers: Sequence[Layer], tensors: Mapping[str, Tensor], shared: Shared
    ) -> tuple[dict[str, Tensor], Notes]:
        """Return a block as its file is to hold it. `tensors` may be the user's own, and must stay as they are."""

    def unpacked(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """What `change` returned, as ordinary weights."""
        return stored

    def _thresholds(self, on_batch: OnBatch) -> dict[str, float]:
        """For the next block, as it is loaded."""
        if self.thresholder is None:
            return {}
        assert isinstance(self.evidence.source, Calibration)
        return self.thresholder.fit(self.evidence.source, on_batch)

    def hessians(self, layers: Sequence[Layer], on_batch: OnBatch) -> Shared:
        """What `change` is given."""
        model = self.job.model
        with applying(model.module, self._thresholds(lambda share: on_batch(share / 2))):
            start = 0.0 if self.thresholder is None else 0.5
            return self.evidence.hessians(
                layers, model.device, lambda share: on_batch(start + (1 - start) * share)
            )

    def _changed(self, block: int, on_batch: OnBatch) -> tuple[dict[str, Tensor], Notes]:
        model, ranks, layers = self.job.model, self.job.ranks, self._blocks[block]
        model.place(tensors := model.read(block))
        self.evidence.held_out.before.run()
        if not block and self.evidence.source is None:  # or else calibration sees to it
            with ranks.together():
                self.evidence.held_out.before.check_order()
        if all(ranks.gather(self._shards.has(block))):
            stored, notes = self._shards.read(block)
        else:
            shared = self.hessians(layers, on_batch)
            with ranks.together():
                stored, notes = self.change(layers, tensors, shared)
                if ranks.is_rank_zero:
                    self._shards.write(block, stored, notes)
        model.release(tensors)
        return {key: tensor.to(model.device) for key, tensor in stored.items()}, notes

    def _block(self, block: int, bar: Bar) -> Notes:
        def show(start: float, end: float, share: float) -> None:
            bar.update(block + start + (end - start) * share, f"block {block}")

        model, (stored, notes) = self.job.model, self._changed(block, partial(show, 0.0, 0.4))
        model.place(tensors := model.from_checkpoint(self.unpacked(stored)))
        thresholds = self._thresholds(
            partial(show, 0.4, 0.6)
        )  # new weights change the inputs of the layers after them
        if isinstance(self.evidence.source, Calibration) and block + 1 < len(model.blocks):
            with applying(model.module, thresholds):
                self.evidence.source.advance(partial(show, 0.6, 1.0))
        with applying(
            model.module, thresholds, self.thresholder.held_out if self.thresholder else None
        ):
            self.evidence.held_out.after.run()
        model.release(tensors)
        show(1.0, 1.0, 0.0)
        return notes

    @contextlib.contextmanager
    def claim(self, purpose: dict[str, Any], needed_bytes: int) -> Iterator[None]:
        """Take the unfinished folder. `purpose` is the settings that decide the weights, as plain JSON."""
        with contextlib.ExitStack() as stack:
            with self.job.ranks.together():
                if self.job.ranks.is_rank_zero:
                    stack.enter_context(self._shards.claim(purpose | self.evidence.purpose))
            self.job.check_space(needed_bytes - self._shards.written_bytes(), "Name another --out.")
            yield

    def _warn_of_old_thresholds(self) -> None:
        if not has_thresholds((model := self.job.model).config):
            return
        if self.thresholder is None:
            log.warning(
                "Warning: the activation thresholds of %s are dropped: they fit its old weights.",
                model.name,
            )
        else:
            log.info(
                "The activation thresholds of %s are ignored, and new ones take their place.",
                model.name,
            )

    def _config(self, keys: dict[str, Any]) -> PreTrainedConfig:
        config = copy.deepcopy(self.job.model.config)
        config.update(keys | {"architectures": [type(self.job.model.module).__name__]})
        drop_thresholds(config)
        if self.thresholder is not None:
            self.thresholder.store(config)
        return config

    def write(self, config_keys: dict[str, Any]) -> Outcome:
        """Inside `claim`: the whole model, with these keys added to its config."""
        model, ranks, held_out, depth = (
            self.job.model,
            self.job.ranks,
            self.evidence.held_out,
            len(self._blocks),
        )
        self._warn_of_old_thresholds()
        if done := sum(map(self._shards.has, range(depth))):
            log.info("Continuing: %d of %d blocks are done already.", done, depth)
        model.place(outside := model.read(None))
        with progress(self.label, depth) as bar:
            notes = [note for block in range(depth) for note in self._block(block, bar)]
        before, after, size = *map(held_out.perplexity, (held_out.before, held_out.after)), 0
        with ranks.together():
            if ranks.is_rank_zero:
                self._shards.write(None, model.to_checkpoint(outside))
                size = self._shards.written_bytes()
                self._shards.finish(model, self.job.tokenizer, self._config(config_keys))
        return Outcome(notes, max(ranks.gather(size)), before, after)

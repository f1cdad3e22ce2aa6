"""What a model is compressed by and judged on: Hessians, from samples or from disk, and held-out sequences."""

import contextlib
import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.compress.calibration import Calibration, OnBatch
from sparsetrain.compress.held_out import HeldOut
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.hessian_files import Origin, StoredHessians, load_hessians
from sparsetrain.compress.hessian_job import origin_of
from sparsetrain.compress.job import Job, require_positive
from sparsetrain.compress.layer_checks import UNMET, OnUseless
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.samples import Data, is_text
from sparsetrain.models.fingerprint import fingerprint

log = logging.getLogger(__name__)

Shared = Iterator[tuple[list[Layer], Hessian]]
"""Each Hessian of a block, with the layers that use it. None is kept once it has been used."""


def calibrated(calibration: Calibration, layers: Container[Layer], on_batch: OnBatch) -> Shared:
    groups = [
        group._replace(layers=[x for x in group.layers if x in layers])
        for group in calibration.groups()
    ]
    groups = [group for group in groups if group.layers]
    hessians = calibration.hessians(groups, False, on_batch)
    return ((group.layers, hessians.pop(group.name)) for group in groups)


def _from_disk(stored: StoredHessians, layers: Sequence[Layer], device: torch.device) -> Shared:
    groups = defaultdict(list)
    for layer in layers:
        groups[stored.stored_name(layer.name)].append(layer)
    for name, users in groups.items():
        hessian = stored[name]
        if len(hessian.matrix) != users[0].inputs:
            raise UserError(
                f"The stored Hessian of {name} has {len(hessian.matrix)} inputs, not {users[0].inputs}."
            )
        yield users, dataclasses.replace(hessian, matrix=hessian.matrix.to(device))


class Evidence(NamedTuple):
    source: Calibration | StoredHessians | None
    held_out: HeldOut
    purpose: dict[str, Any]
    """What must be the same for an interrupted job to continue."""

    def hessians(self, layers: Sequence[Layer], device: torch.device, on_batch: OnBatch) -> Shared:
        """Of the next block, which must be loaded. Without a source, there are none."""
        if isinstance(self.source, Calibration):
            return calibrated(self.source, set(layers), on_batch)
        return iter(()) if self.source is None else _from_disk(self.source, layers, device)


def _check_hessians(
    job: Job, stored: StoredHessians, targets: Sequence[Sequence[Layer]], on_useless: OnUseless
) -> None:
    if stored.origin.model_digest != fingerprint(job.model):
        raise UserError(
            f"The Hessians in {stored.folder} come from another model, {stored.origin.model}."
        )
    if lacking := [
        str(block)
        for block, layers in enumerate(targets)
        if any(x.name not in stored for x in layers)
    ]:
        raise UserError(
            f"{stored.folder} lacks the Hessians of block(s) {', '.join(lacking)}. `sparsetrain hessians` adds them."
        )
    for layer in itertools.chain(*targets):
        if not stored.tokens(layer.name):
            on_useless(layer.name, UNMET)


def _unseen(job: Job, data: Data, origin: Origin | None, seq_len: int | None) -> list[Tensor]:
    """What `data` holds besides the samples that the Hessians came from."""
    if origin is not None and is_text(data):
        with contextlib.suppress(UserError):  # too short to be the same text
            if (
                drawn := job.draw(data, origin.samples, origin.seq_len)
            ).digest() == origin.data_digest:
                return drawn.rest
    return job.draw(data, 0, seq_len).rest


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments that `quantize`, `prune` and `calibrate_thresholds` have in common."""

    data: Data | None
    hessians: str | Path | None
    samples: int
    seq_len: int | None
    eval_data: Data | None
    eval_samples: int
    batch_size: int | None

    def __post_init__(self) -> None:
        sizes = {"samples": self.samples, "seq_len": self.seq_len, "batch_size": self.batch_size}
        require_positive(**sizes, eval_samples=self.eval_samples or None)

    @property
    def has_text(self) -> bool:
        return is_text(self.data) or is_text(self.eval_data)

    def _without_calibration(self, job: Job, data: Data) -> tuple[Origin | None, list[Tensor]]:
        """Hold out what calibration would have left, so that perplexities compare. If that is nothing, all of it."""
        if is_text(data):
            with contextlib.suppress(UserError):  # too short to calibrate on
                if (drawn := job.draw(data, self.samples, self.seq_len)).rest:
                    return origin_of(job.model, data, drawn), drawn.rest
        return None, job.draw(data, 0, self.seq_len).rest

    def gather(
        self,
        job: Job,
        targets: Sequence[Sequence[Layer]],
        on_useless: OnUseless,
        calibrate: bool = True,
    ) -> Evidence:
        """`targets` are each block's layers. Unless `calibrate`, the data is only scored."""
        source: Calibration | StoredHessians | None = None
        origin: Origin | None = None
        rest: list[Tensor] = []
        if self.hessians is not None:
            source = load_hessians(self.hessians)
            _check_hessians(job, source, targets, on_useless)
            origin = source.origin
            rest = [] if self.data is None else _unseen(job, self.data, origin, self.seq_len)
        elif self.data is not None and calibrate:
            drawn = job.draw(self.data, self.samples, self.seq_len)
            origin, rest = origin_of(job.model, self.data, drawn), drawn.rest
            source = Calibration(job.model, drawn.calibration, self.batch_size, job.ranks)
        elif self.data is not None:
            origin, rest = self._without_calibration(job, self.data)
        if self.eval_data is not None:
            rest = _unseen(job, self.eval_data, origin, self.seq_len)
        held_out = HeldOut(job, rest[: self.eval_samples])
        if self.eval_samples and not held_out.tokens:
            log.warning(
                "Warning: no text is held out, so perplexity is not measured. --eval-data gives some."
            )
        if source is None:
            purpose = {"model_digest": fingerprint(job.model)}
        else:
            purpose = {
                key: getattr(origin, key)
                for key in ("samples", "seq_len", "dtype", "model_digest", "data_digest")
            }
        return Evidence(source, held_out, purpose | {"stored_hessians": self.hessians is not None})

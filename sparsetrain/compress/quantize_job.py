"""`quantize`: check all that can be checked, and then run GPTQ over the model."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.compress.calibration import Calibration
from sparsetrain.compress.grid import Scheme
from sparsetrain.compress.held_out import HeldOut
from sparsetrain.compress.hessian_files import Origin, StoredHessians, load_hessians
from sparsetrain.compress.hessian_job import origin_of
from sparsetrain.compress.job import Job, require_positive, start
from sparsetrain.compress.layer_gptq import UNMET, Method
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.quantize_run import Run
from sparsetrain.compress.report import QuantizationReport
from sparsetrain.compress.samples import Data, Samples, is_text
from sparsetrain.compress.shards import Shards
from sparsetrain.compress.targets import choose_targets
from sparsetrain.models.fingerprint import fingerprint
from sparsetrain.models.save import check_destination
from sparsetrain.models.streamed import Source

log = logging.getLogger(__name__)


def _check_hessians(job: Job, stored: StoredHessians, targets: Sequence[Sequence[Layer]], method: Method) -> None:
    if stored.origin.model_digest != fingerprint(job.model):
        raise UserError(f"The Hessians in {stored.folder} come from another model, {stored.origin.model}.")
    if lacking := [str(block) for block, layers in enumerate(targets) if any(x.name not in stored for x in layers)]:
        raise UserError(
            f"{stored.folder} lacks the Hessians of block(s) {', '.join(lacking)}. `sparsetrain hessians` adds them."
        )
    for layer in itertools.chain(*targets):
        if not stored.tokens(layer.name):
            method.permit_rounding(layer.name, UNMET)


def _unseen(job: Job, data: Data, origin: Origin, seq_len: int | None) -> list[Tensor]:
    """What `data` holds besides the samples that the Hessians came from."""
    if is_text(data):
        with contextlib.suppress(UserError):  # too short to be the same text
            if (drawn := job.draw(data, origin.samples, origin.seq_len)).digest() == origin.data_digest:
                return drawn.rest
    return job.draw(data, 0, seq_len).rest


def _needed_bytes(job: Job, packed: set[Layer], scheme: Scheme) -> int:
    weights = sum(layer.inputs * layer.outputs for layer in packed)
    groups = weights // scheme.group_size if scheme.group_size else sum(layer.outputs for layer in packed)
    others = job.model.stored_bytes(without={layer.parameter for layer in packed})
    return others + weights * scheme.bits // 8 + 5 * groups


def quantize(
    model: Source,
    data: Data | None,
    out: str | Path,
    *,
    hessians: str | Path | None = None,
    bits: int = 4,
    group_size: int = 128,
    symmetric: bool = True,
    act_order: bool = True,
    damping: float = 0.01,
    allow_rounding: bool = False,
    skip: Sequence[str] = (),
    samples: int = 128,
    seq_len: int | None = None,
    eval_data: Data | None = None,
    eval_samples: int = 16,
    batch_size: int | None = None,
    tokenizer: PreTrainedTokenizerFast | None = None,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
) -> QuantizationReport:
    """Write `model` to `out`, quantized from `data` or from stored `hessians`. The model itself is not changed.

    Among several ranks, all must call it. docs/compression.md has the arguments.
    """
    method = Method(Scheme(bits, group_size, symmetric), act_order, damping, allow_rounding)
    require_positive(samples=samples, seq_len=seq_len, batch_size=batch_size, eval_samples=eval_samples or None)
    if data is None and hessians is None:
        raise UserError("GPTQ needs --data to calibrate on, or stored --hessians.")
    with (
        start(model, out, tokenizer, is_text(data) or is_text(eval_data), device, dtype) as job,
        contextlib.ExitStack() as stack,
    ):
        with job.ranks.together():
            check_destination(Path(out))
        targets = choose_targets(job.model, method.scheme, [skip] if isinstance(skip, str) else skip)
        source: Calibration | StoredHessians
        if hessians is not None:
            source = load_hessians(hessians)
            _check_hessians(job, source, targets.blocks, method)
            origin = source.origin
            drawn = Samples([], [] if data is None else _unseen(job, data, origin, seq_len))
        else:
            assert data is not None
            drawn = job.draw(data, samples, seq_len)
            origin = origin_of(job.model, data, drawn)
            source = Calibration(job.model, drawn.calibration, batch_size, job.ranks)
        if eval_data is not None:
            drawn = drawn._replace(rest=_unseen(job, eval_data, origin, seq_len))
        held_out = HeldOut(job, drawn.rest[:eval_samples])
        if eval_samples and not held_out.tokens:
            log.warning("Warning: no text is held out, so perplexity is not measured. --eval-data gives some.")
        shards = Shards(job.out, len(targets.blocks))
        purpose = dataclasses.asdict(method.scheme) | {"act_order": act_order, "damping": damping, "skip": list(skip)}
        purpose |= {key: getattr(origin, key) for key in ("samples", "seq_len", "dtype", "model_digest", "data_digest")}
        purpose |= {"stored_hessians": hessians is not None}
        with job.ranks.together():
            if job.ranks.first:
                stack.enter_context(shards.claim(purpose))
        job.check_space(
            _needed_bytes(job, targets.packed, method.scheme) - shards.written_bytes(), "Name another --out."
        )
        return Run(job, method, targets, source, held_out, shards).finish()

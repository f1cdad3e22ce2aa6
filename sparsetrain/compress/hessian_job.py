"""Compute and store the Hessians of a model's blocks."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.compress import hessian_files as files
from sparsetrain.compress.calibration import Calibration, Group
from sparsetrain.compress.job import Job, require_positive, start
from sparsetrain.compress.layers import find_layers
from sparsetrain.compress.samples import Data, Samples, is_text
from sparsetrain.data.stream import Text
from sparsetrain.models.fingerprint import fingerprint
from sparsetrain.models.streamed import Source, StreamedModel

log = logging.getLogger(__name__)


def origin_of(model: StreamedModel, data: Data, samples: Samples) -> files.Origin:
    return files.Origin(
        model=model.name,
        model_digest=fingerprint(model),
        data=data.name if isinstance(data, Text) else str(data) if is_text(data) else "token ids",
        data_digest=samples.digest(),
        samples=len(samples.calibration),
        seq_len=max(map(len, samples.calibration)),
        dtype=str(model.dtype).removeprefix("torch."),
    )


def _chosen(layers: Iterable[int] | None, depth: int) -> list[int]:
    chosen = set()
    for block in (
        range(depth) if layers is None else layers if isinstance(layers, Iterable) else [layers]
    ):
        if not isinstance(block, int) or not 0 <= block < depth:
            raise UserError(
                f"--layers names block {block!r}, but the model's {depth} blocks are 0 to {depth - 1}."
            )
        chosen.add(block)
    if not chosen:
        raise UserError("--layers names no block.")
    return sorted(chosen)


def _missing(job: Job, origin: files.Origin, chosen: Sequence[int]) -> list[int]:
    """The blocks still to do, as the first rank sees them."""
    with job.ranks.together():
        if job.ranks.is_rank_zero and (job.out / files.MANIFEST).exists():
            if difference := files.StoredHessians(job.out).origin.difference(origin):
                raise UserError(f"{job.out} holds Hessians from {difference}. Name a new folder.")
        elif (
            job.ranks.is_rank_zero
            and job.out.exists()
            and (not job.out.is_dir() or any(job.out.glob("[!.]*")))
        ):
            raise UserError(
                f"{job.out} already exists, and holds something other than Hessians. Name a new folder."
            )
    return job.ranks.gather(
        [block for block in chosen if not files.block_file(job.out, block).exists()]
    )[0]


def _needed_bytes(model: StreamedModel, first: Sequence[Group], blocks: Sequence[int]) -> int:
    """Layers are taken to share inputs as their namesakes in the first block do."""
    followers = {
        layer.name.removeprefix(f"{model.prefix}.0")
        for group in first
        for layer in group.layers[1:]
    }
    return sum(
        4 * layer.inputs**2
        for block in blocks
        for layer in find_layers(model, block)
        if layer.name.removeprefix(f"{model.prefix}.{block}") not in followers
    )


def _compute(
    job: Job, origin: files.Origin, calibration: Calibration, blocks: Sequence[int]
) -> None:
    model, sparse, unmet = job.model, 0, []
    model.load(None)
    with progress("Hessians", blocks[-1] + 1) as bar:
        for block in range(blocks[-1] + 1):

            def show(share: float, block: int = block) -> None:
                bar.update(block + share, f"block {block}")

            names = model.load(block)
            groups = calibration.groups() if block in blocks or not block else []
            if not block:
                job.check_space(_needed_bytes(model, groups, blocks), "--layers computes a part.")
            if block in blocks:
                hessians = calibration.hessians(groups, True, show)
                sparse += sum(group.sparse for group in groups)
                unmet += [name for name, hessian in hessians.items() if not hessian.tokens]
                with job.ranks.together():
                    if job.ranks.is_rank_zero:
                        users = {
                            group.name: [layer.name for layer in group.layers] for group in groups
                        }
                        if not (job.out / files.MANIFEST).exists():
                            files.write_origin(job.out, origin)
                        files.write_block(job.out, block, origin, hessians, users)
                del hessians
            else:
                calibration.advance(show)
            model.release(names)
    if sparse:
        log.info("%d Hessian(s) came from sparse activations, through TwELL.", sparse)
    if unmet:
        log.warning(
            "Warning: no token reached %d layer(s), such as %s. Their Hessians are zero.",
            len(unmet),
            unmet[0],
        )


def compute_hessians(
    model: Source,
    data: Data,
    out: str | Path,
    *,
    samples: int = 128,
    seq_len: int | None = None,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    tokenizer: PreTrainedTokenizerFast | None = None,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
) -> files.StoredHessians | None:
    """Store XᵀX of the input of every layer in the blocks `layers`, and return them. Blocks in `out` are kept.

    Among several ranks, all must call it, and only the first returns them. docs/compression.md has the arguments.
    """
    require_positive(samples=samples, seq_len=seq_len, batch_size=batch_size)
    with start(model, out, tokenizer, is_text(data), device, dtype) as job:
        chosen = _chosen(layers, len(job.model.blocks))
        drawn = job.draw(data, samples, seq_len)
        origin = origin_of(job.model, data, drawn)
        blocks = _missing(job, origin, chosen)
        if len(blocks) < len(chosen):
            log.info(
                "%s has %d of the %d block(s) already.", out, len(chosen) - len(blocks), len(chosen)
            )
        try:
            if blocks:
                _compute(
                    job,
                    origin,
                    Calibration(job.model, drawn.calibration, batch_size, job.ranks),
                    blocks,
                )
        except KeyboardInterrupt:
            if (job.out / files.MANIFEST).exists():
                log.info("Kept the finished blocks in %s. Repeat the command to go on.", out)
            raise
        return files.StoredHessians(job.out) if job.ranks.is_rank_zero else None

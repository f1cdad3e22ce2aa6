"""`compute_hessians`: store the Hessians of a model's layers, for later `quantize` or `prune` jobs.

It streams the model as the pipeline does, but changes no weight and writes no model.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import sole_writer
from sparsetrain.compress.calibration.calibrator import Calibrator, InputGroup
from sparsetrain.compress.calibration.data import (
    Data,
    SampleSource,
    check_positive,
    is_text,
    open_text,
)
from sparsetrain.compress.calibration.hessians import (
    MANIFEST,
    Hessian,
    HessianOrigin,
    StoredHessians,
    block_path,
    read_manifest,
    write_block,
    write_manifest,
)
from sparsetrain.compress.keywords import keywords_in_errors
from sparsetrain.compress.layers import find_layers
from sparsetrain.compress.pipeline import CompressionJob, open_job
from sparsetrain.models.streamed import ModelSource, StreamedModel

log = logging.getLogger(__name__)


@keywords_in_errors
def compute_hessians(
    model: ModelSource,
    data: Data,
    out: str | Path,
    *,
    samples: int = 128,
    seq_len: int | None = None,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    text_field: str = "text",
    keep_special_tokens: bool = False,
    tokenizer: PreTrainedTokenizerFast | None = None,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
) -> StoredHessians | None:
    """Store the Hessian XᵀX of every linear layer's input, and return the stored Hessians.

    Under several ranks, all must make the call, and all but rank 0 get None.

    Args:
        model: A Hugging Face folder, a Hub name or a `transformers` model.
        data: The calibration text, or token ids, alone or in batches.
        out: A new folder, or one that an equal call began. The blocks that it holds are kept.
        samples: How many sequences to draw from a text. Token ids are all used.
        seq_len: The tokens in each sequence. The default is 2048, or the model's positions.
        layers: The transformer blocks to compute, counted from 0. The default is all of them.
        batch_size: How many sequences pass through a block at once.
        text_field: The field or column that holds the text.
        keep_special_tokens: Whether a special token that the text spells out becomes that token.
        tokenizer: The tokenizer for text. The default is the one in the model's folder.
        device: The device to compute on, or "auto".
        dtype: The dtype that the blocks compute in. "auto" is bf16 on a GPU and fp32 on a CPU.
    """
    check_positive(samples=samples, seq_len=seq_len, batch_size=batch_size)
    data = open_text(data, text_field, keep_special_tokens)
    with (
        open_job(
            model,
            out,
            tokenizer=tokenizer,
            needs_tokenizer=is_text(data),
            device=device,
            dtype=dtype,
            writes_model=False,
        ) as job,
        _claim_folder(job),
    ):
        requested = _check_block_numbers(layers, len(job.model.blocks))
        source = SampleSource(job.model, job.tokenizer)
        stored_digest = None
        with contextlib.suppress(UserError):  # A folder that is unfit is refused below.
            stored_digest = read_manifest(job.out).data_digest
        split = source.draw(data, samples, seq_len, stored_digest)
        origin = source.describe_origin(data, split)

        missing = _find_missing_blocks(job, origin, requested)
        if done := len(requested) - len(missing):
            log.info("%s has %d of the %d block(s) already.", out, done, len(requested))
        try:
            if missing:
                calibrator = Calibrator(job.model, split.calibration, batch_size, job.ranks)
                _compute_blocks(job, origin, calibrator, missing)
        except KeyboardInterrupt:
            if (job.out / MANIFEST).exists():
                log.info("Kept the finished blocks in %s. Repeat the command to continue.", out)
            raise
        return StoredHessians(job.out) if job.ranks.is_rank_zero else None


@contextlib.contextmanager
def _claim_folder(job: CompressionJob) -> Iterator[None]:
    """Refuse on every rank if another job is writing the folder, and keep others out of it."""
    with contextlib.ExitStack() as stack:
        with job.ranks.fail_together():
            if job.ranks.is_rank_zero and not job.out.is_file():
                if not job.out.exists():
                    stack.callback(_remove_if_empty, job.out)
                # The lock lies inside the folder, whose parent may be read-only.
                stack.enter_context(sole_writer(job.out / MANIFEST))
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _check_block_numbers(layers: Iterable[int] | None, block_count: int) -> list[int]:
    """Return the block numbers that the argument `layers` names, sorted and without repeats."""
    if layers is None:
        layers = range(block_count)
    elif not isinstance(layers, Iterable):
        layers = [layers]
    blocks = set()
    for block in layers:
        if not isinstance(block, int) or not 0 <= block < block_count:
            raise UserError(
                f"--layers names block {block!r}, but the model's {block_count} blocks are "
                f"0 to {block_count - 1}."
            )
        blocks.add(block)
    if not blocks:
        raise UserError("--layers names no block.")
    return sorted(blocks)


def _check_folder(folder: Path, origin: HessianOrigin) -> None:
    """Refuse a `folder` with anything but whole Hessians of this `origin` and hidden files."""
    if (folder / MANIFEST).exists():
        stored = StoredHessians(folder)
        if difference := stored.origin.describe_difference(origin):
            raise UserError(f"{folder} holds Hessians from {difference}. Name a new folder.")
        stored.verify()
    elif folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise UserError(
            f"{folder} already exists, and holds something other than Hessians. Name a new folder."
        )


def _find_missing_blocks(
    job: CompressionJob, origin: HessianOrigin, requested: Sequence[int]
) -> list[int]:
    """Return the `requested` blocks that have no file yet. Every rank gets rank 0's answer."""
    with job.ranks.fail_together():
        if job.ranks.is_rank_zero:
            _check_folder(job.out, origin)
    missing = [block for block in requested if not block_path(job.out, block).exists()]
    return job.ranks.gather(missing)[0]


def _estimate_bytes(
    model: StreamedModel, first_block_groups: Sequence[InputGroup], blocks: Sequence[int]
) -> int:
    """Return the size of the Hessians of `blocks`, if their layers share inputs as block 0's do."""
    without_own_hessian = {
        layer.name.removeprefix(f"{model.prefix}.0")
        for group in first_block_groups
        for layer in group.layers[1:]
    }
    return sum(
        torch.float32.itemsize * layer.in_features**2
        for block in blocks
        for layer in find_layers(model, block)
        if layer.name.removeprefix(f"{model.prefix}.{block}") not in without_own_hessian
    )


def _store_block(
    job: CompressionJob,
    origin: HessianOrigin,
    block: int,
    groups: Sequence[InputGroup],
    hessians: Mapping[str, Hessian],
) -> None:
    """Write one block's file on rank 0, and before it the manifest if the folder has none."""
    layer_names = {group.name: [layer.name for layer in group.layers] for group in groups}
    with job.ranks.fail_together():
        if job.ranks.is_rank_zero:
            if not (job.out / MANIFEST).exists():
                write_manifest(job.out, origin)
            write_block(job.out, block, origin, hessians, layer_names)


def _compute_blocks(
    job: CompressionJob, origin: HessianOrigin, calibrator: Calibrator, blocks: Sequence[int]
) -> None:
    """Take the samples as far as the last of the sorted `blocks`, and store those blocks."""
    model = job.model
    sparse_count = 0
    unreached_layers = []
    model.load(None)
    with progress("Hessians", blocks[-1] + 1) as progress_bar:
        for block in range(blocks[-1] + 1):

            def on_progress(fraction: float, block: int = block) -> None:
                progress_bar.update(block + fraction, f"block {block}")

            loaded_names = model.load(block)
            # Block 0 is always traced, because its groups tell how much disk space is needed.
            groups = calibrator.find_input_groups() if block in blocks or block == 0 else []
            if block == 0:
                needed_bytes = _estimate_bytes(model, groups, blocks)
                job.check_disk_space(needed_bytes, "--layers computes a part.")

            if block in blocks:
                hessians = calibrator.sum_hessians(groups, on_progress, advance=True)
                sparse_count += sum(group.sparse for group in groups)
                unreached_layers += [name for name in hessians if not hessians[name].tokens]
                _store_block(job, origin, block, groups, hessians)
                del hessians  # They must be freed before the next block's are allocated.
            else:
                calibrator.advance(on_progress)
            model.release(loaded_names)

    if sparse_count:
        log.info("%d Hessian(s) came from sparse activations, through TwELL.", sparse_count)
    if unreached_layers:
        log.warning(
            "Warning: no token reached %d layer(s), such as %s. Their Hessians are zero.",
            len(unreached_layers),
            unreached_layers[0],
        )

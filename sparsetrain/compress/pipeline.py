"""The pipeline that `quantize`, `prune` and `calibrate_thresholds` share.

Each of those functions checks its arguments, opens the model with `open_job`, and hands its
`CompressionMethod` to `run_pipeline`. That opens the calibration data, and then, with the weights
of one transformer block in memory at a time, it

1. collects the statistics of the block's inputs on the calibration samples,
2. lets the method compress the block,
3. writes the block's shard in another thread, and meanwhile
4. advances the activations through the block as it was written.

Last, it writes the config and has the method build its report. Under several ranks, all take every
step on their part of the samples, and only rank 0 writes.
"""

import contextlib
import copy
import dataclasses
import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from sparsetrain.common.background import in_background
from sparsetrain.common.console import progress
from sparsetrain.common.devices import choose_device, choose_dtype, explain_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import nearest_existing, require_writable, user_path
from sparsetrain.common.ranks import Ranks, launched_ranks
from sparsetrain.compress.calibration.activations import OnProgress, progress_within
from sparsetrain.compress.calibration.calibrator import HessianGroups
from sparsetrain.compress.calibration.data import (
    CalibrationData,
    DataOptions,
    SampleSource,
    load_calibration_data,
)
from sparsetrain.compress.layers import LinearLayer, choose_layers, warn_of_unknown_weights
from sparsetrain.compress.shards import ShardWriter
from sparsetrain.models.as_silu import name_silu_if_marked
from sparsetrain.models.load import load_model_tokenizer
from sparsetrain.models.save import check_destination
from sparsetrain.models.side_files import SideFiles, find_side_files
from sparsetrain.models.streamed import ModelSource, StreamedModel
from sparsetrain.models.thresholds import drop_thresholds, has_thresholds, threshold_hooks

if TYPE_CHECKING:
    from sparsetrain.compress.thresholds import ThresholdFitter

ReportT = TypeVar("ReportT")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompressionJob:
    """An opened model, the ranks that work on it, and the folder that the result goes to."""

    model: StreamedModel
    tokenizer: PreTrainedTokenizerFast | None
    ranks: Ranks
    out: Path
    side_files: SideFiles

    def check_disk_space(self, needed_bytes: int, advice: str) -> None:
        """Raise on every rank if rank 0, which alone writes, lacks the space."""
        with self.ranks.fail_together():
            free_bytes = shutil.disk_usage(nearest_existing(self.out)).free
            if self.ranks.is_rank_zero and needed_bytes > free_bytes:
                raise UserError(
                    f"{self.out} needs {needed_bytes / 1e9:,.2f} GB, and its disk has "
                    f"{free_bytes / 1e9:,.2f} GB free. {advice}"
                )


def _choose_rank_device(requested: str, ranks: Ranks) -> torch.device:
    """Return the device to compute on. Unless a GPU is named, each rank takes its own."""
    device = choose_device(requested)
    if device.type == "cuda" and ":" not in requested and ranks.size > 1:
        return choose_device(f"cuda:{ranks.local_rank}")
    return device


@contextlib.contextmanager
def open_job(
    source: ModelSource,
    out: str | Path,
    *,
    tokenizer: PreTrainedTokenizerFast | None,
    needs_tokenizer: bool,
    device: torch.device | str,
    dtype: torch.dtype | str,
    writes_model: bool = True,
    allow_quantized: bool = False,
) -> Iterator[CompressionJob]:
    """Open a model for streaming, inside a process group if there are several ranks.

    Args:
        source: A folder, a Hub name or a `transformers` model.
        out: The folder that the job will write.
        tokenizer: The user's tokenizer. Without one, that of a folder or a Hub model is loaded.
        needs_tokenizer: Whether a tokenizer that does not load is an error.
        device: The device to compute on, or "auto".
        dtype: The dtype to compute in, or "auto".
        writes_model: Whether `out` becomes a model. If not, it may hold files already.
        allow_quantized: Whether the model may be a quantized one.
    """
    ranks = launched_ranks()
    folder = user_path(out).resolve()
    compute_device = _choose_rank_device(str(device), ranks)
    compute_dtype = choose_dtype(str(dtype).removeprefix("torch."), compute_device)

    name = source.name_or_path if isinstance(source, PreTrainedModel) else source
    if isinstance(name, str | Path) and name and user_path(name).resolve() == folder:
        raise UserError(f"{out} is the model's own folder. Name a new one.")
    if ranks.is_rank_zero:
        require_writable(folder, out)

    model = StreamedModel(source, compute_device, compute_dtype, allow_quantized=allow_quantized)
    warn_of_unknown_weights(model)
    has_own_tokenizer = tokenizer is None
    if tokenizer is None and not isinstance(source, PreTrainedModel):
        try:
            tokenizer = load_model_tokenizer(source)
        except UserError:
            if needs_tokenizer:
                raise

    with (
        ranks.process_group(compute_device) if ranks.size > 1 else contextlib.nullcontext(),
        torch.inference_mode(False),  # Calibration reads version counters, which that mode drops.
        torch.no_grad(),
        explain_out_of_memory("Lower --batch-size, --samples or --seq-len."),
    ):
        side_files: SideFiles = {}
        if writes_model:
            with ranks.fail_together():
                check_destination(Path(out))
                if ranks.is_rank_zero and not isinstance(source, PreTrainedModel):
                    side_files = find_side_files(source, with_tokenizer=has_own_tokenizer)
        yield CompressionJob(model, tokenizer, ranks, folder, side_files)


class CompressedBlock(NamedTuple):
    """One transformer block, as its shard holds it."""

    tensors: dict[str, Tensor]
    """All of the block's tensors, by their names in a checkpoint."""
    layer_reports: list[dict[str, Any]]
    """Each layer's report as plain JSON, so that a job that continues can read it back."""


class PipelineResult(NamedTuple):
    """What the pipeline measured, for the method's report."""

    layer_reports: list[dict[str, Any]]
    written_bytes: int
    perplexity_before: float | None
    perplexity_after: float | None
    held_out_tokens: int


class CompressionMethod(ABC, Generic[ReportT]):
    """What the pipeline does to each transformer block.

    A subclass's constructor checks its options against the model, so that a mistake is refused
    before any work starts.
    """

    verb: str
    """What the method does to a layer, for messages, as in "quantize"."""
    progress_label: str
    needs_calibration: bool = True
    """Whether the method needs statistics. If not, the data only measures perplexity."""
    can_match_original: bool = False
    """Whether the method takes `MatchedHessian`s. It must then call `replace_weight`."""
    threshold_fitter: "ThresholdFitter | None" = None
    """If it is set, each block gets activation thresholds. These need calibration samples."""

    def __init__(self, job: CompressionJob, skip: Sequence[str]) -> None:
        """Choose the layers to compress. `skip` is a list of name patterns, or a single one."""
        self.job = job
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.blocks = choose_layers(job.model, self.skip, self.verb)

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return the options that decide the weights, as plain JSON.

        They are stored with an unfinished job, which continues only under the same ones.
        """

    @abstractmethod
    def check_fallback(self, layer_name: str, reason: str) -> None:
        """Raise unless the method may do without a layer's Hessian, which `reason` rules out."""

    def output_bytes(self) -> int:
        """Return about how much disk space the compressed model takes."""
        return self.job.model.stored_bytes()

    def collect_statistics(
        self, data: CalibrationData, layers: Sequence[LinearLayer], on_progress: OnProgress
    ) -> HessianGroups | None:
        """Return the Hessians for `compress_block`. The block's original weights are loaded."""
        return data.hessian_groups(layers, self.job.model.device, on_progress)

    @abstractmethod
    def compress_block(
        self,
        layers: Sequence[LinearLayer],
        tensors: Mapping[str, Tensor],
        hessians: HessianGroups | None,
    ) -> CompressedBlock:
        """Compress the `layers` of one block.

        `tensors` are all of the block's original tensors, by their names in the model. They may
        belong to the user's own model, and must not be changed.
        """

    def replace_weight(self, layer: LinearLayer, weight: Tensor) -> None:
        """Put a layer's new weight [outputs, inputs] into the model, for later Hessians to see."""
        assert layer.expert is None
        self.job.model.set_tensors({layer.parameter: weight.T if layer.transposed else weight})

    def decompress_block(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors of a `CompressedBlock` as ordinary weights."""
        return tensors

    def config_updates(self) -> dict[str, Any]:
        """Return the keys to add to the model's `config.json`."""
        return {}

    @abstractmethod
    def build_report(self, result: PipelineResult) -> ReportT:
        """Return what the public function returns. Every rank calls it."""


def run_pipeline(method: CompressionMethod[ReportT], data_options: DataOptions) -> ReportT:
    """Compress the model of `method.job` into the job's folder, and return the method's report."""
    job = method.job
    model = job.model
    block_count = len(method.blocks)
    shards = ShardWriter(job.out, block_count)
    if data_options.match_original is None:
        can_match = method.can_match_original and data_options.hessians is None
        match_original = can_match and _matches_by_default(job, shards)
        data_options = dataclasses.replace(data_options, match_original=match_original)
    data = load_calibration_data(
        data_options,
        SampleSource(model, job.tokenizer),
        job.ranks,
        method.blocks,
        calibrate=method.needs_calibration,
        check_fallback=method.check_fallback,
        stored_digest=shards.stored_settings().get("data_digest"),
    )
    settings = method.settings() | {"skip": method.skip} | data.settings

    with _claim_output(job, shards, settings, method.output_bytes()):
        _warn_of_old_thresholds(method)
        if unused := model.unused_keys:
            log.info("%d tensor(s) such as %s are copied unchanged.", len(unused), unused[0])
        if done := shards.count_written_blocks():
            log.info("Continuing: %d of %d blocks are done already.", done, block_count)

        # The embeddings, the head and the other tensors outside the blocks stay loaded throughout.
        outer_tensors = model.read(None)
        model.set_tensors(outer_tensors)
        layer_reports = []
        with progress(method.progress_label, block_count) as progress_bar:
            for block in range(block_count):

                def on_progress(fraction: float, block: int = block) -> None:
                    progress_bar.update(block + fraction, f"block {block}")

                layer_reports += _process_block(method, data, shards, block, on_progress)

        perplexity_before = data.held_out.perplexity(data.held_out.before)
        perplexity_after = data.held_out.perplexity(data.held_out.after)
        written_bytes = _finish_output(method, shards, outer_tensors)
        result = PipelineResult(
            layer_reports=layer_reports,
            written_bytes=written_bytes,
            perplexity_before=perplexity_before,
            perplexity_after=perplexity_after,
            held_out_tokens=data.held_out.tokens,
        )
        return method.build_report(result)


def _matches_by_default(job: CompressionJob, shards: ShardWriter) -> bool:
    """Return True, unless an unfinished job began without matching. Every rank must call it."""
    earlier = shards.stored_settings() if shards.written_bytes() else {}
    return all(job.ranks.gather(bool(earlier.get("match_original", True))))


def _process_block(
    method: CompressionMethod[Any],
    data: CalibrationData,
    shards: ShardWriter,
    block: int,
    on_progress: OnProgress,
) -> list[dict[str, Any]]:
    """Take one block through all four steps, and return the reports of its layers."""
    compressed, needs_writing = _compress_or_read(
        method, data, shards, block, progress_within(on_progress, 0.0, 0.4)
    )
    ranks = method.job.ranks

    def write_shard() -> None:
        if needs_writing and ranks.is_rank_zero:
            shards.write(block, compressed.tensors, compressed.layer_reports)

    with in_background(write_shard, method.job.model.device) as writing:
        _pass_compressed_block(method, data, compressed, block, on_progress)
        with ranks.fail_together():
            writing.result()
    on_progress(1.0)
    return compressed.layer_reports


def _pass_compressed_block(
    method: CompressionMethod[Any],
    data: CalibrationData,
    compressed: CompressedBlock,
    block: int,
    on_progress: OnProgress,
) -> None:
    """Fit the block's thresholds, and move the calibration and held-out samples past it."""
    model = method.job.model
    # Later blocks are calibrated and evaluated on the outputs of this one as it was written.
    tensors = model.from_checkpoint(method.decompress_block(compressed.tensors))
    model.set_tensors(tensors)

    # Thresholds are fitted now, because new weights change the inputs of the layers after them.
    thresholds = {}
    held_out_counts = None
    if method.threshold_fitter is not None:
        thresholds = method.threshold_fitter.fit_block(data, progress_within(on_progress, 0.4, 0.6))
        held_out_counts = method.threshold_fitter.held_out_counts

    is_last_block = block + 1 == len(model.blocks)
    if data.calibrator is not None and not is_last_block:
        with threshold_hooks(model.module, thresholds):
            data.calibrator.advance(progress_within(on_progress, 0.6, 1.0))
    with threshold_hooks(model.module, thresholds, held_out_counts):
        data.held_out.after.run_next_block()
    model.release(tensors)


def _compress_or_read(
    method: CompressionMethod[Any],
    data: CalibrationData,
    shards: ShardWriter,
    block: int,
    on_progress: OnProgress,
) -> tuple[CompressedBlock, bool]:
    """Compress a block, or read the shard that an interrupted job left.

    Also return whether the block's shard has yet to be written.
    """
    model = method.job.model
    ranks = method.job.ranks
    tensors = model.read(block)
    model.set_tensors(tensors)

    data.held_out.before.run_next_block()
    if block == 0 and data.calibrator is None and data.stored_hessians is None:
        # Calibration makes this check, whether it runs now or ran for the stored Hessians.
        with ranks.fail_together():
            data.held_out.before.check_block_order()

    if all(ranks.gather(shards.has_block(block))):
        stored_tensors, layer_reports = shards.read(block)
        # The first release wrote the text model of a multimodal one under keys of its own.
        compressed_tensors = model.with_stored_prefixes(stored_tensors)
        needs_writing = compressed_tensors.keys() != stored_tensors.keys()
        if data.calibrator is not None:
            data.calibrator.skip_block()
    else:
        layers = method.blocks[block]
        hessians = method.collect_statistics(data, layers, on_progress)
        with ranks.fail_together():
            compressed_tensors, layer_reports = method.compress_block(layers, tensors, hessians)
        needs_writing = True

    model.release(tensors)
    on_device = {name: tensor.to(model.device) for name, tensor in compressed_tensors.items()}
    return CompressedBlock(on_device, layer_reports), needs_writing


@contextlib.contextmanager
def _claim_output(
    job: CompressionJob, shards: ShardWriter, settings: dict[str, Any], output_bytes: int
) -> Iterator[None]:
    """Hold the unfinished folder on rank 0, after checking its settings and the disk space."""
    with contextlib.ExitStack() as stack:
        with job.ranks.fail_together():
            if job.ranks.is_rank_zero:
                stack.enter_context(shards.claim(settings))
        job.check_disk_space(output_bytes - shards.written_bytes(), "Name another --out.")
        yield


def _warn_of_old_thresholds(method: CompressionMethod[Any]) -> None:
    """Say what becomes of the activation thresholds that the source model has, if any."""
    model = method.job.model
    if not has_thresholds(model.config):
        return
    if method.threshold_fitter is None:
        log.warning(
            "Warning: the activation thresholds of %s are dropped: they fit its old weights.",
            model.name,
        )
    else:
        log.info(
            "The activation thresholds of %s are ignored, and new ones take their place.",
            model.name,
        )


def _build_config(method: CompressionMethod[Any]) -> PreTrainedConfig:
    """Return the config of the compressed model."""
    model = method.job.model
    config = copy.deepcopy(model.config)
    config.update(method.config_updates() | {"architectures": [model.architecture()]})
    name_silu_if_marked(config)
    drop_thresholds(config)
    if method.threshold_fitter is not None:
        method.threshold_fitter.store_in(config)
    return config


def _finish_output(
    method: CompressionMethod[Any], shards: ShardWriter, outer_tensors: Mapping[str, Tensor]
) -> int:
    """Write the last shard and the config, and return the size of all shards on every rank."""
    job = method.job
    written_bytes = 0
    with job.ranks.fail_together():
        if job.ranks.is_rank_zero:
            model = job.model
            shards.write(None, model.unchanged_checkpoint(outer_tensors) | model.unused_tensors())
            written_bytes = shards.written_bytes()
            shards.finish(
                _build_config(method), model.generation_config, job.tokenizer, job.side_files
            )
    return max(job.ranks.gather(written_bytes))

"""The data of a compression job: calibration samples or stored Hessians, and held-out sequences.

`load_calibration_data` turns the user's `DataOptions` into the `CalibrationData` that the pipeline
reads.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.compress.calibration.activations import (
    OnProgress,
    StreamedActivations,
    make_batches,
)
from sparsetrain.compress.calibration.calibrator import Calibrator, HessianGroups
from sparsetrain.compress.calibration.hessians import HessianOrigin, StoredHessians, load_hessians
from sparsetrain.compress.calibration.matching import MatchingCalibrator
from sparsetrain.compress.layers import LinearLayer
from sparsetrain.compress.reconstruction import NO_TOKENS_REASON
from sparsetrain.data.corpus import TextStream
from sparsetrain.data.special_tokens import added_bos, cut_sequence
from sparsetrain.inference.evaluate import choose_seq_len, loss_to_perplexity
from sparsetrain.models.streamed import StreamedModel, model_fingerprint

Data = str | Path | TextStream | Tensor | Iterable[Tensor | Mapping[str, Tensor]]
"""Text, as `--data` names it, or token ids [sequences, tokens], alone or in batches.

A batch may also be a mapping with `input_ids` and an `attention_mask`.
"""

_Data = TypeVar("_Data", bound=Data | None)

_SAMPLING_RANGE = 16  # Samples are drawn from up to this many times as much text as they need.
_HELD_OUT_TOKENS_PER_BATCH = 2048  # The logits of this many tokens are in memory at once.

log = logging.getLogger(__name__)


def is_text(data: Data | None) -> bool:
    """Return whether `data` names text, which needs a tokenizer, rather than token ids."""
    return isinstance(data, str | Path | TextStream)


def open_text(data: _Data, field: str, keep_special_tokens: bool) -> _Data | TextStream:
    """Open `data` with these reading options if it is the name of a text, or else return it."""
    if isinstance(data, str | Path):
        return TextStream(str(data), field, keep_special_tokens)
    return data


def check_positive(**counts: int | None) -> None:
    """Refuse any of the named `counts` that is neither None nor a positive integer."""
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise UserError(f"{name} must be a positive whole number, not {count!r}.")


@dataclass(frozen=True)
class DataOptions:
    """The arguments about data that `quantize`, `prune` and `calibrate_thresholds` share."""

    data: Data | None
    hessians: str | Path | None
    samples: int
    seq_len: int | None
    eval_data: Data | None
    eval_samples: int
    batch_size: int | None
    match_original: bool | None = False
    """Whether to calibrate toward the original model's outputs. With None, the pipeline decides."""

    def __post_init__(self) -> None:
        if self.match_original and self.hessians is not None:
            raise UserError(
                "--match-original runs the model on --data, so it cannot use stored --hessians."
            )
        check_positive(
            samples=self.samples,
            seq_len=self.seq_len,
            batch_size=self.batch_size,
            eval_samples=self.eval_samples or None,  # 0 turns the evaluation off.
        )

    @property
    def needs_tokenizer(self) -> bool:
        return is_text(self.data) or is_text(self.eval_data)


class SampleSplit(NamedTuple):
    """Token sequences without padding, split into calibration samples and the remainder."""

    calibration: list[Tensor]
    remainder: list[Tensor]

    def digest(self) -> str:
        """Return a hash of the calibration samples. Stored files hold it, so it must not change."""
        encoded = (
            f"{len(ids)} ".encode() + ids.numpy().astype("<i8").tobytes()
            for ids in self.calibration
        )
        return hashlib.sha256(b"".join(encoded)).hexdigest()


def _split_text(
    text: TextStream, tokenizer: PreTrainedTokenizerFast | None, samples: int, seq_len: int
) -> SampleSplit:
    """Cut the start of `text` into windows of `seq_len` tokens, and pick `samples` at random."""
    if tokenizer is None or tokenizer.eos_token_id is None:
        raise UserError(
            "Text needs the model's tokenizer, with an EOS token to put between documents."
        )
    tokens = text.tokens(tokenizer, _SAMPLING_RANGE * max(samples, 64) * seq_len)
    if len(tokens) < samples * seq_len:
        raise UserError(
            f"Too little calibration text: {text.name} has {len(tokens):,} tokens, and "
            f"{samples:,} samples of {seq_len:,} need {samples * seq_len:,}. "
            "Give more text, or lower --samples or --seq-len."
        )
    bos_id = added_bos(tokenizer)
    windows = [
        torch.from_numpy(cut_sequence(tokens, start, seq_len, bos_id, text.rules))
        for start in range(0, len(tokens), seq_len)
    ]

    # RandomState gives the same order in every NumPy release. A last, shorter window stays last.
    full_windows = len(tokens) // seq_len
    shuffled = [windows[index] for index in np.random.RandomState(0).permutation(full_windows)]
    shuffled += windows[full_windows:]
    return SampleSplit(shuffled[:samples], shuffled[samples:])


def _remove_padding(batch: Any) -> list[Tensor]:
    """Check one of the user's batches, and return its non-empty sequences without padding."""
    ids = batch
    mask = None
    if isinstance(batch, Mapping):
        ids = batch.get("input_ids")
        mask = batch.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dim() not in (1, 2):
        raise UserError(
            "A batch must be a tensor of token ids [sequences, tokens], "
            "or a mapping with such input_ids."
        )
    if mask is None:
        mask = torch.ones_like(ids)
    elif getattr(mask, "shape", None) != ids.shape:
        raise UserError(
            f"An attention_mask must be a tensor shaped like its input_ids, {tuple(ids.shape)}."
        )
    rows = torch.atleast_2d(ids.long()).cpu()
    row_masks = torch.atleast_2d(mask).cpu() != 0
    return [row[row_mask] for row, row_mask in zip(rows, row_masks, strict=True) if row_mask.any()]


def split_samples(
    data: Data, tokenizer: PreTrainedTokenizerFast | None, samples: int, seq_len: int
) -> SampleSplit:
    """Split `data` into calibration samples and the remainder.

    Text gives `samples` windows of `seq_len` tokens, from seeded places. Token ids are taken as
    they are, and all of them become calibration samples unless `samples` is 0.
    """
    if isinstance(data, str | Path):
        data = TextStream(str(data))
    if isinstance(data, TextStream):
        return _split_text(data, tokenizer, samples, seq_len)

    is_one_batch = isinstance(data, Tensor | Mapping) or not isinstance(data, Iterable)
    batches: Iterable[Any] = [data] if is_one_batch else data
    sequences = [ids for batch in batches for ids in _remove_padding(batch)]
    if not sequences:
        raise UserError("The batches hold no token.")
    if samples:
        return SampleSplit(calibration=sequences, remainder=[])
    return SampleSplit(calibration=[], remainder=sequences)


@dataclass(frozen=True)
class SampleSource:
    """Draws samples for one model, and checks that they fit its positions and its vocabulary."""

    model: StreamedModel
    tokenizer: PreTrainedTokenizerFast | None

    def draw(
        self, data: Data, samples: int, seq_len: int | None, stored_digest: str | None = None
    ) -> SampleSplit:
        """Return the checked `split_samples` of `data`. Without `seq_len`, the model decides it.

        `stored_digest` is that of the samples behind stored work. If only the first reading rules
        give those, they are used, so that the work continues.
        """
        module = self.model.module
        seq_len = choose_seq_len(module, seq_len)
        split = split_samples(data, self.tokenizer, samples, seq_len)
        if stored_digest and is_text(data) and split.digest() != stored_digest:
            with contextlib.suppress(UserError):
                text = data if isinstance(data, TextStream) else TextStream(str(data))
                earlier = split_samples(text.under_first_rules(), self.tokenizer, samples, seq_len)
                if earlier.digest() == stored_digest:
                    split = earlier
        sequences = [*split.calibration, *split.remainder]
        choose_seq_len(module, max(map(len, sequences)))  # This refuses ids that are too long.

        vocabulary_size = len(module.get_input_embeddings().weight)
        lowest, highest = torch.cat(sequences).aminmax()
        if lowest < 0 or highest >= vocabulary_size:
            token = int(lowest if lowest < 0 else highest)
            raise UserError(
                f"The data holds the token {token}, but the model has {vocabulary_size:,}."
            )
        return split

    def draw_held_out(
        self, data: Data, origin: HessianOrigin | None, seq_len: int | None
    ) -> list[Tensor]:
        """Return the sequences of `data`, less the calibration samples that `origin` describes."""
        if origin is not None and is_text(data):
            # A text that is too short to give those samples is another text.
            with contextlib.suppress(UserError):
                split = self.draw(data, origin.samples, origin.seq_len, origin.data_digest)
                if split.digest() == origin.data_digest:
                    return split.remainder
        return self.draw(data, 0, seq_len).remainder

    def describe_origin(self, data: Data, split: SampleSplit) -> HessianOrigin:
        """Return the origin of Hessians that come from `split`, which was drawn from `data`."""
        if isinstance(data, TextStream):
            data_name = data.name
        else:
            data_name = str(data) if is_text(data) else "token ids"
        return HessianOrigin(
            model=self.model.name,
            model_digest=model_fingerprint(self.model),
            data=data_name,
            data_digest=split.digest(),
            samples=len(split.calibration),
            seq_len=max(map(len, split.calibration)),
            dtype=str(self.model.dtype).removeprefix("torch."),
        )


class HeldOutSet:
    """Held-out sequences, which measure perplexity while the model's blocks stream past.

    They go through each block twice: `before` with its original weights, and `after` with its
    compressed ones. Every token but a sequence's first is scored. The ranks divide the sequences.
    """

    def __init__(self, model: StreamedModel, ranks: Ranks, sequences: Sequence[Tensor]) -> None:
        scored = [ids for ids in sequences if len(ids) > 1]
        batches = make_batches(scored[ranks.rank :: ranks.size], _HELD_OUT_TOKENS_PER_BATCH)
        inputs = [batch[:, :-1] for batch in batches]
        self._ranks = ranks
        self._labels = [batch[:, 1:] for batch in batches]
        self.tokens = sum(len(ids) - 1 for ids in scored)
        self.before = StreamedActivations(model, inputs)
        self.after = StreamedActivations(model, inputs)

    def perplexity(self, activations: StreamedActivations) -> float | None:
        """Return the perplexity of `before` or `after`, once they have passed the last block."""
        if not self.tokens:
            return None
        losses = self._ranks.gather(activations.total_loss(self._labels))
        return loss_to_perplexity(sum(losses) / self.tokens)


def _read_hessian_groups(
    stored: StoredHessians, layers: Sequence[LinearLayer], device: torch.device
) -> HessianGroups:
    """Read the Hessians of `layers` onto `device`, one at a time."""
    layers_by_hessian = defaultdict(list)
    for layer in layers:
        layers_by_hessian[stored.stored_name(layer.name)].append(layer)
    for name, group_layers in layers_by_hessian.items():
        hessian = stored[name]
        in_features = group_layers[0].in_features
        if len(hessian.matrix) != in_features:
            raise UserError(
                f"The stored Hessian of {name} has {len(hessian.matrix)} inputs, not {in_features}."
            )
        yield group_layers, dataclasses.replace(hessian, matrix=hessian.matrix.to(device))


@dataclass(frozen=True)
class CalibrationData:
    """The source of a job's statistics, and the sequences that its result is evaluated on.

    At most one of `calibrator` and `stored_hessians` is set. Magnitude pruning may have neither.
    """

    calibrator: Calibrator | None
    stored_hessians: StoredHessians | None
    held_out: HeldOutSet
    settings: dict[str, Any]
    """What identifies the model and the samples. An interrupted job continues only if it agrees."""

    def hessian_groups(
        self,
        layers: Sequence[LinearLayer],
        device: torch.device,
        on_progress: OnProgress,
        thresholds: Mapping[str, float] | None = None,
    ) -> HessianGroups | None:
        """Return the Hessians of `layers`, or None if there is no source of any.

        The layers belong to the next block, whose weights must be loaded. Calibration applies
        `thresholds` to their inputs.
        """
        if self.calibrator is not None:
            return self.calibrator.hessian_groups(set(layers), on_progress, thresholds)
        if self.stored_hessians is not None:
            return _read_hessian_groups(self.stored_hessians, layers, device)
        return None


def _check_stored_hessians(
    stored: StoredHessians,
    model: StreamedModel,
    blocks: Sequence[Sequence[LinearLayer]],
    check_fallback: Callable[[str, str], None],
) -> None:
    """Refuse Hessians that come from another model, or that do not cover the layers of `blocks`."""
    if stored.origin.model_digest != model_fingerprint(model):
        raise UserError(
            f"The Hessians in {stored.folder} come from another model, {stored.origin.model}."
        )
    missing_blocks = [
        str(block)
        for block, layers in enumerate(blocks)
        if any(layer.name not in stored for layer in layers)
    ]
    if missing_blocks:
        raise UserError(
            f"{stored.folder} lacks the Hessians of block(s) {', '.join(missing_blocks)}. "
            "`sparsetrain hessians` adds them."
        )
    for layer in itertools.chain(*blocks):
        if not stored.tokens(layer.name):
            check_fallback(layer.name, NO_TOKENS_REASON)
    stored.verify()


def _draw_for_evaluation_only(
    source: SampleSource, data: Data, options: DataOptions
) -> tuple[HessianOrigin | None, list[Tensor]]:
    """Return the unused samples' origin and the held-out sequences, for a job with no calibration.

    It holds out what calibration would have left, so that its perplexity compares with those of
    other methods. If calibration would have left nothing, it holds out all of `data`.
    """
    if is_text(data):
        with contextlib.suppress(UserError):  # The text may be too short to calibrate on.
            split = source.draw(data, options.samples, options.seq_len)
            if split.remainder:
                return source.describe_origin(data, split), split.remainder
    return None, source.draw(data, 0, options.seq_len).remainder


def load_calibration_data(
    options: DataOptions,
    source: SampleSource,
    ranks: Ranks,
    blocks: Sequence[Sequence[LinearLayer]],
    *,
    calibrate: bool,
    check_fallback: Callable[[str, str], None],
    stored_digest: str | None = None,
) -> CalibrationData:
    """Open and check the data that `options` name.

    Args:
        options: The user's arguments.
        source: Draws samples for the model that is to be compressed.
        ranks: The processes that divide the samples.
        blocks: The layers to compress in each transformer block.
        calibrate: Whether the job needs statistics. If not, `options.data` is only evaluated on.
        check_fallback: Is given the name of each layer whose stored Hessian is unusable, and the
            reason. It raises unless the job can do without that Hessian.
        stored_digest: The digest of the samples that an interrupted job used, if there is one.
    """
    model = source.model
    calibrator = None
    stored = None
    origin = None
    unseen: list[Tensor] = []
    if options.hessians is not None:
        stored = load_hessians(options.hessians)
        _check_stored_hessians(stored, model, blocks, check_fallback)
        origin = stored.origin
        if options.data is not None:
            unseen = source.draw_held_out(options.data, origin, options.seq_len)
    elif options.data is not None and calibrate:
        split = source.draw(options.data, options.samples, options.seq_len, stored_digest)
        origin = source.describe_origin(options.data, split)
        calibrator_class = MatchingCalibrator if options.match_original else Calibrator
        calibrator = calibrator_class(model, split.calibration, options.batch_size, ranks)
        unseen = split.remainder
    elif options.data is not None:
        origin, unseen = _draw_for_evaluation_only(source, options.data, options)

    if options.eval_data is not None:
        unseen = source.draw_held_out(options.eval_data, origin, options.seq_len)
    held_out = HeldOutSet(model, ranks, unseen[: options.eval_samples])
    if options.eval_samples and not held_out.tokens:
        log.warning(
            "Warning: no text is held out, so perplexity is not measured. --eval-data gives some."
        )

    settings: dict[str, Any]
    if calibrator is None and stored is None:
        settings = {"model_digest": model_fingerprint(model)}  # No sample affects the weights.
    else:
        assert origin is not None
        settings = {
            "samples": origin.samples,
            "seq_len": origin.seq_len,
            "dtype": origin.dtype,
            "model_digest": origin.model_digest,
            "data_digest": origin.data_digest,
        }
    settings["stored_hessians"] = stored is not None
    settings["match_original"] = isinstance(calibrator, MatchingCalibrator)
    return CalibrationData(calibrator, stored, held_out, settings)

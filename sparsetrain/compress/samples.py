"""The token sequences that calibrate a model, and those held out to judge it."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.data.stream import Text
from sparsetrain.data.tokens import Encoder

Data = str | Path | Text | Tensor | Iterable[Tensor | Mapping[str, Tensor]]
"""What `--data` takes; or token ids [sequences, tokens], alone or in batches, which may have an `attention_mask`."""

_SPREAD = 16  # samples are drawn from up to this many times as much text


class Samples(NamedTuple):
    calibration: list[Tensor]
    """Each is one sequence, with no padding."""
    rest: list[Tensor]

    def digest(self) -> str:
        parts = (
            f"{len(ids)} ".encode() + ids.numpy().astype("<i8").tobytes()
            for ids in self.calibration
        )
        return hashlib.sha256(b"".join(parts)).hexdigest()


def is_text(data: Data | None) -> bool:
    return isinstance(data, str | Path | Text)


def _from_text(
    text: Text, tokenizer: PreTrainedTokenizerFast | None, samples: int, seq_len: int
) -> Samples:
    if tokenizer is None or tokenizer.eos_token_id is None:
        raise UserError(
            "Text needs the model's tokenizer, with an end token to put between documents."
        )
    tokens = text.tokens(Encoder(tokenizer), _SPREAD * max(samples, 64) * seq_len)
    if len(tokens) < samples * seq_len:
        raise UserError(
            f"Too little calibration text: {text.name} has {len(tokens):,} tokens, and {samples:,} samples of "
            f"{seq_len:,} need {samples * seq_len:,}. Give more text, or lower --samples or --seq-len."
        )
    windows, whole = (
        torch.from_numpy(tokens.astype(np.int64)).split(seq_len),
        len(tokens) // seq_len,
    )
    if (start := tokenizer.bos_token_id) is not None and tokenizer("a")["input_ids"][0] == start:
        for window in windows:  # such a model has never seen a sequence without it
            window[0] = start
    order = [
        *np.random.RandomState(0).permutation(whole),
        *range(whole, len(windows)),
    ]  # a stream that never changes
    return Samples([windows[i] for i in order[:samples]], [windows[i] for i in order[samples:]])


def _unpadded(batch: Any) -> list[Tensor]:
    ids, mask = (
        (batch.get("input_ids"), batch.get("attention_mask"))
        if isinstance(batch, Mapping)
        else (batch, None)
    )
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dim() not in (1, 2):
        raise UserError(
            "A batch must be a tensor of token ids [sequences, tokens], or a mapping with such input_ids."
        )
    if mask is not None and getattr(mask, "shape", None) != ids.shape:
        raise UserError(
            f"An attention_mask must be a tensor shaped like its input_ids, {tuple(ids.shape)}."
        )
    rows, real = (
        torch.atleast_2d(t).cpu()
        for t in (ids.long(), torch.ones_like(ids) if mask is None else mask)
    )
    return [row[kept != 0] for row, kept in zip(rows, real, strict=True) if kept.any()]


def draw(
    data: Data, tokenizer: PreTrainedTokenizerFast | None, samples: int, seq_len: int
) -> Samples:
    """From text, `samples` windows at seeded places. Token ids are all taken as they are, if `samples` is not 0."""
    if isinstance(data, str | Path | Text):
        return _from_text(
            data if isinstance(data, Text) else Text(str(data)), tokenizer, samples, seq_len
        )
    batches = (
        data if isinstance(data, Iterable) and not isinstance(data, Tensor | Mapping) else [data]
    )
    rows = [row for batch in batches for row in _unpadded(batch)]
    if not rows:
        raise UserError("The batches hold no token.")
    return Samples(rows, []) if samples else Samples([], rows)


def batched(sequences: Sequence[Tensor], tokens: int) -> list[Tensor]:
    """Only sequences of one length share a batch, so nothing is ever padded."""
    lengths = itertools.groupby(sorted(sequences, key=len, reverse=True), len)
    return [
        batch
        for length, same in lengths
        for batch in torch.stack(list(same)).split(max(tokens // length, 1))
    ]

"""Perplexity of any causal language model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.console import progress
from sparsetrain.common.devices import explaining_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.data.stream import Text
from sparsetrain.data.tokens import Encoder
from sparsetrain.inference.logits import plain_head, summed_loss
from sparsetrain.models.thresholding import Tally, applying, thresholds_of

_SEQ_LEN = 2048
_TOKENS_PER_BATCH = 4096
_LARGEST_LOSS = 700.0  # whose exponential is still a float


@dataclass(frozen=True)
class Evaluation:
    perplexity: float
    loss: float
    """In nats, the mean over `tokens`."""
    tokens: int
    sequences: int
    seq_len: int
    activation_sparsity: float | None = None
    """Of the thresholded layers' inputs, each counting for the weights that it skips. None if there are none."""

    def __str__(self) -> str:
        share = self.activation_sparsity
        return (
            f"Perplexity {self.perplexity:,.3f} (loss {self.loss:.4f}) on {self.tokens:,} tokens, "
            f"in {self.sequences:,} sequence(s) of up to {self.seq_len:,}."
        ) + (
            ""
            if share is None
            else f" With its thresholds, the activation sparsity is {share:.2%}."
        )


def context_length(config: Any) -> int | None:
    config = config.get_text_config()
    limits = (
        getattr(config, key, None)
        for key in ("max_position_embeddings", "max_seq_len", "max_target_positions")
    )
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def choose_seq_len(model: Any, asked: int | None) -> int:
    positions = context_length(model.config)
    if asked and positions and asked > positions:
        raise UserError(f"--seq-len is {asked:,}, but the model has only {positions:,} positions.")
    return asked or min(_SEQ_LEN, positions or _SEQ_LEN)


def perplexity_of(loss: float) -> float:
    """From the mean loss in nats."""
    if not loss < _LARGEST_LOSS:
        raise UserError(f"The loss is {loss:g}. The weights are damaged, or need --dtype fp32.")
    return math.exp(loss)


def _batches(
    tokens: np.ndarray, start: int, seq_len: int, batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and labels. Each token is a label once; the tail is a shorter batch of its own, so nothing is padded."""
    at = 0
    while at < len(tokens):
        length = min(seq_len, len(tokens) - at)
        end = at + min(batch_size, (len(tokens) - at) // length) * length
        span = torch.from_numpy(
            np.append(tokens[at - 1] if at else start, tokens[at:end]).astype(np.int64)
        )
        yield span[:-1].view(-1, length), span[1:].view(-1, length)
        at = end


@torch.no_grad()
@explaining_out_of_memory("Lower --batch-size or --seq-len.")
def perplexity(
    model: Any,
    tokens: np.ndarray,
    start: int,
    seq_len: int,
    batch_size: int | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> Evaluation:
    """Score every token once, in sequences that do not overlap. The first is predicted from `start`."""
    modes = {module: module.training for module in model.modules()}
    total, done, tally = 0.0, 0, Tally()
    try:
        head = plain_head(model.eval())
        batch_size = batch_size or (1 if head is None else max(_TOKENS_PER_BATCH // seq_len, 1))
        with progress("Evaluating", len(tokens)) as bar, applying(model, thresholds or {}, tally):
            for inputs, labels in _batches(tokens, start, seq_len, batch_size):
                total += summed_loss(model, head, inputs.to(model.device), labels.to(model.device))
                done += labels.numel()
                bar.update(done, f"perplexity {perplexity_of(total / done):,.2f}")
    finally:
        for module, training in modes.items():
            module.training = training
    return Evaluation(
        perplexity_of(total / done),
        total / done,
        done,
        math.ceil(done / seq_len),
        seq_len,
        tally.sparsity,
    )


def evaluate(
    model: Any,
    tokenizer: PreTrainedTokenizerFast,
    text: Text,
    *,
    seq_len: int | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    thresholds: bool = True,
) -> Evaluation:
    """Score `text`, or its first `samples` sequences. End tokens count between documents, but not after the last.

    The model's activation thresholds apply to every token, unless `thresholds` is false.
    """
    applied = thresholds_of(model) if thresholds else {}
    seq_len, vocabulary = choose_seq_len(model, seq_len), len(model.get_input_embeddings().weight)
    if tokenizer.eos_token_id is None:
        raise UserError(
            "The model's tokenizer has no end token, and documents are separated by it."
        )
    encoder, limit = Encoder(tokenizer), samples and samples * seq_len
    too_large = UserError(
        f"The tokenizer has {encoder.size:,} tokens, but the model only {vocabulary:,}."
    )
    if tokenizer.vocab_size > vocabulary:
        raise too_large
    tokens = text.tokens(encoder, limit)
    if len(tokens) != limit:
        tokens = tokens[:-1]
    if not len(tokens):
        raise UserError("The tokenizer finds no token in this text.")
    start = getattr(model.config.get_text_config(), "bos_token_id", None)
    if start not in tokenizer.all_special_ids:  # a config's default may name an ordinary token
        start = encoder.end
    if (
        max(int(tokens.max()), start) >= vocabulary
    ):  # added tokens beyond the model do no harm until they are met
        raise too_large
    return perplexity(model, tokens, start, seq_len, batch_size, applied)

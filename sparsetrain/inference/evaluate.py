"""The perplexity of any causal language model, without all of a batch's logits in memory."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.console import progress
from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.data.corpus import TextStream
from sparsetrain.data.special_tokens import UNSCORED, added_bos, unscore_bos
from sparsetrain.models.thresholds import (
    SkippedWeightCounter,
    applicable_thresholds,
    threshold_hooks,
)

_DEFAULT_SEQ_LEN = 2048
_DEFAULT_TOKENS_PER_BATCH = 4096
_LOGITS_PER_CHUNK = 2**25
_MAX_LOSS = 700.0  # A float still holds its exponential.
# The config keys under which different model families give their context length.
_CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. `sparsetrain eval --json` prints these fields."""

    perplexity: float
    loss: float
    """The mean cross-entropy per token, in nats."""
    tokens: int
    sequences: int
    seq_len: int
    activation_sparsity: float | None = None
    """The share of the thresholded layers' weights that met a zero input, if there are any."""

    def __str__(self) -> str:
        report = (
            f"Perplexity {self.perplexity:,.3f} (loss {self.loss:.4f}) on {self.tokens:,} tokens, "
            f"in {self.sequences:,} sequence(s) of up to {self.seq_len:,}."
        )
        sparsity = self.activation_sparsity
        if sparsity is not None:
            report += f" With its thresholds, the activation sparsity is {sparsity:.2%}."
        return report


def evaluate(
    model: Any,
    tokenizer: PreTrainedTokenizerFast,
    text: TextStream,
    *,
    seq_len: int | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    thresholds: bool = True,
) -> Evaluation:
    """Measure a model's perplexity on a text.

    The EOS tokens between documents are scored, but not the one after the last document. If the
    tokenizer adds a BOS, every sequence begins with it.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        text: The documents to score.
        seq_len: The tokens per sequence. The default is 2048, or the context length if less.
        samples: Score only this many sequences, from the start.
        batch_size: The sequences per forward pass.
        thresholds: Whether the model's activation thresholds apply. They apply to every token.
    """
    layer_thresholds = applicable_thresholds(model) if thresholds else {}
    seq_len = choose_seq_len(model, seq_len)
    if tokenizer.eos_token_id is None:
        raise UserError("The model's tokenizer has no EOS token, which separates documents.")
    eos_id = tokenizer.eos_token_id
    vocab_size = len(model.get_input_embeddings().weight)
    too_large = f"The tokenizer has {len(tokenizer):,} tokens, but the model only {vocab_size:,}."
    if tokenizer.vocab_size > vocab_size:
        raise UserError(too_large)

    token_limit = None if samples is None else samples * seq_len
    tokens = text.tokens(tokenizer, token_limit)
    if len(tokens) != token_limit and tokens[-1] == eos_id:  # The whole text was read.
        tokens = tokens[:-1]
    bos_id = added_bos(tokenizer)
    if not (tokens != bos_id).any():
        raise UserError("The tokenizer finds no token in this text.")

    first_id = bos_id
    if first_id is None:
        first_id = getattr(model.config.get_text_config(), "bos_token_id", None)
        # A config's default may name an ordinary token.
        if first_id not in tokenizer.all_special_ids:
            first_id = eos_id
    # Added tokens that lie beyond the model's vocabulary do no harm unless they occur.
    if max(int(tokens.max()), first_id) >= vocab_size:
        raise UserError(too_large)
    sequences = _sequences(tokens, seq_len, first_id, bos_id, eos_id)
    return _score_sequences(model, sequences, len(tokens), seq_len, batch_size, layer_thresholds)


def evaluate_as_wikitext(
    model: Any,
    tokenizer: PreTrainedTokenizerFast,
    rows: Sequence[str],
    *,
    seq_len: int | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    thresholds: bool = True,
) -> Evaluation:
    """Measure perplexity as the papers on GPTQ, SparseGPT and Wanda do on WikiText-2.

    The `rows` are joined by two newlines, and tokenized as one text with the tokenizer's defaults.
    That is cut into windows of `seq_len` tokens, and the remainder is dropped. A window's first
    token is not scored. The other arguments are those of `evaluate`.
    """
    layer_thresholds = applicable_thresholds(model) if thresholds else {}
    seq_len = choose_seq_len(model, seq_len)
    if seq_len < 2:
        raise UserError("--seq-len must be 2 or more, since a window's first token is not scored.")
    ids = torch.tensor(tokenizer("\n\n".join(rows), verbose=False)["input_ids"])
    if len(ids) < seq_len:
        raise UserError(
            f"The text has {len(ids):,} tokens, which do not fill one window of {seq_len:,}. "
            "Give more text, or lower --seq-len."
        )
    windows = ids.unfold(0, seq_len, seq_len)[:samples]
    vocab_size = len(model.get_input_embeddings().weight)
    if windows.max() >= vocab_size:
        raise UserError(
            f"The tokenizer has {len(tokenizer):,} tokens, but the model only {vocab_size:,}."
        )
    sequences = ((window[:-1], window[1:]) for window in windows)
    total_tokens = len(windows) * (seq_len - 1)
    return _score_sequences(model, sequences, total_tokens, seq_len, batch_size, layer_thresholds)


def context_length(config: Any) -> int | None:
    """Return the most tokens that the model takes, or None if its config gives no limit."""
    text_config = config.get_text_config()
    for key in _CONTEXT_LENGTH_KEYS:
        limit = getattr(text_config, key, None)
        if isinstance(limit, int) and limit > 0:
            return max(limit, _scaled_rope_length(text_config, limit))
    return None


def _scaled_rope_length(text_config: Any, limit: int) -> int:
    """Return the length that scaled RoPE reaches, where the config's `limit` may be the old one."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return limit
    return int((rope.get("original_max_position_embeddings") or limit) * (rope.get("factor") or 1))


def choose_seq_len(model: Any, requested: int | None) -> int:
    """Return the requested sequence length if it fits the model's context, or else a default."""
    context = context_length(model.config)
    if context is None:
        return requested or _DEFAULT_SEQ_LEN
    if requested and requested > context:
        raise UserError(
            f"--seq-len is {requested:,}, but the model has only {context:,} positions."
        )
    return requested or min(_DEFAULT_SEQ_LEN, context)


def loss_to_perplexity(loss: float) -> float:
    """Return the perplexity for a mean loss in nats. Raise if the loss is NaN or far too large."""
    if not loss < _MAX_LOSS:
        raise UserError(f"The loss is {loss:g}. The weights are damaged, or need --dtype fp32.")
    return math.exp(loss)


def _sequences(
    tokens: np.ndarray, seq_len: int, first_id: int, bos_id: int | None, eos_id: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the inputs and the labels of each sequence, such that each token is a label once.

    Args:
        tokens: The text.
        seq_len: The most tokens in a sequence.
        first_id: The token that the text follows.
        bos_id: The token that every sequence begins with, or None to begin with the text's own.
        eos_id: The token between documents.
    """
    start = 0
    while start < len(tokens):
        if tokens[start] == bos_id and bos_id != eos_id:  # The sequence gets its BOS below.
            start += 1
            continue
        previous = tokens[start - 1] if start and bos_id is None else first_id
        span = np.append(previous, tokens[start : start + seq_len]).astype(np.int64)
        ids = torch.from_numpy(span)
        yield ids[:-1], unscore_bos(ids[1:], bos_id, eos_id)
        start += seq_len


def _batches(
    sequences: Iterable[tuple[Tensor, Tensor]], batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Stack sequences to [batch, length]. A shorter one begins a new batch, and is not padded."""
    for _, same_length in itertools.groupby(sequences, lambda sequence: len(sequence[0])):
        while batch := list(itertools.islice(same_length, batch_size)):
            inputs, labels = zip(*batch, strict=True)
            yield torch.stack(inputs), torch.stack(labels)


@torch.no_grad()
@explain_out_of_memory("Lower --batch-size or --seq-len.")
def _score_sequences(
    model: Any,
    sequences: Iterable[tuple[Tensor, Tensor]],
    total_tokens: int,
    seq_len: int,
    batch_size: int | None,
    thresholds: Mapping[str, float],
) -> Evaluation:
    """Score sequences of inputs and labels, which hold about `total_tokens` labels in all."""
    was_training = {module: module.training for module in model.modules()}
    counter = SkippedWeightCounter()
    total_loss = 0.0
    scored = 0
    sequence_count = 0
    try:
        head = _find_chunkable_head(model.eval())
        if not batch_size:
            # Without such a head, all logits of a batch are in memory at once.
            batch_size = 1 if head is None else max(_DEFAULT_TOKENS_PER_BATCH // seq_len, 1)
        with (
            progress("Evaluating", total_tokens) as bar,
            threshold_hooks(model, thresholds, counter),
        ):
            for inputs, labels in _batches(sequences, batch_size):
                device = model.device
                total_loss += summed_loss(model, head, inputs.to(device), labels.to(device))
                scored += int((labels != UNSCORED).sum())
                sequence_count += len(labels)
                bar.update(scored, f"perplexity {loss_to_perplexity(total_loss / scored):,.2f}")
    finally:
        for module, training in was_training.items():
            module.training = training
    return Evaluation(
        perplexity=loss_to_perplexity(total_loss / scored),
        loss=total_loss / scored,
        tokens=scored,
        sequences=sequence_count,
        seq_len=seq_len,
        activation_sparsity=counter.sparsity,
    )


def _find_chunkable_head(model: Any) -> nn.Module | None:
    """Return the LM head if the logits are just its output. Many models scale or cap them after it.

    A trial decides: the head's output is replaced by large values, which must come back unchanged.
    """
    head = model.get_output_embeddings()
    if head is None:
        return None
    planted = []

    def plant_values(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        values = torch.linspace(-1000, 1000, output.numel(), device=output.device)
        planted.append(values.view(output.shape).to(output.dtype))
        return planted[-1].clone()  # The model may change its logits in place.

    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    with head.register_forward_hook(plant_values):
        logits = model(input_ids=ids, use_cache=False).logits
    return head if len(planted) == 1 and torch.equal(logits.float(), planted[0].float()) else None


def summed_loss(model: Any, head: nn.Module | None, inputs: Tensor, labels: Tensor) -> float:
    """Return the sum of −log p(label) over a batch.

    Args:
        model: A causal language model.
        head: The LM head, if the logits are just its output. They are then computed for one chunk
            of tokens at a time. With None, the model computes them all at once.
        inputs: [batch, length].
        labels: [batch, length].
    """
    head_inputs = []

    def intercept_hidden_states(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        """Keep the hidden states, and let the model's own call of the head see only one token."""
        head_inputs.append(args[0])
        return args[0][..., -1:, :]

    # `rows` has a row for each token: its logits, or the hidden state from which `head` makes them.
    if head is None:
        rows = logits = model(input_ids=inputs, use_cache=False).logits
    else:
        with head.register_forward_pre_hook(intercept_hidden_states):
            logits = model(input_ids=inputs, use_cache=False).logits
        rows = head_inputs[0]

    chunk_tokens = max(_LOGITS_PER_CHUNK // logits.shape[-1], 1)
    row_chunks = rows.flatten(0, -2).split(chunk_tokens)
    label_chunks = labels.flatten().split(chunk_tokens)
    total = torch.zeros((), dtype=torch.float64, device=labels.device)
    for row_chunk, label_chunk in zip(row_chunks, label_chunks, strict=True):
        chunk_logits = (row_chunk if head is None else head(row_chunk)).float()
        total += F.cross_entropy(chunk_logits, label_chunk, reduction="sum")
        del chunk_logits  # Free them before the next chunk's are computed.
    return total.item()

"""The public `generate`: continue a batch of prompts, and report the speed and the kernels."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import now
from sparsetrain.data.special_tokens import stop_tokens
from sparsetrain.inference.continuation import Continuation
from sparsetrain.inference.decoder import StaticDecoder, StockDecoder, make_decoder
from sparsetrain.inference.evaluate import context_length
from sparsetrain.inference.packing.prepare import (
    PackMode,
    describe_layers,
    load_for_generate,
    resolve_device_and_dtype,
)
from sparsetrain.inference.request import GenerationRequest, Sampling, make_request, start_chat
from sparsetrain.models.thresholds import applicable_thresholds, read_thresholds
from sparsetrain.runs.opening import open_architecture, open_tokenizer

StreamCallback = Callable[[int, str], object]
"""Receives the index of a prompt, and a new piece of its continuation."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The result of `generate`. Its `str` is a report of the speed and the kernels."""

    texts: list[str]
    """The continuation of each prompt, without special tokens."""
    tokens: list[list[int]]
    """The token ids of each continuation, including an EOS token."""
    ended: list[bool]
    """Whether each continuation stopped at an EOS token."""
    prefill_seconds: float
    """The time until the first tokens, without loading, compiling and capturing."""
    tokens_per_s: float | None
    """The rate of the later tokens, over the whole batch. It is None if there were none."""
    loop: str
    """How the decode steps ran, such as `static cache, compiled blocks, CUDA graph`."""
    kernels: dict[str, str]
    """What computed each layer in a decode step, by the layer's name."""
    activation_sparsity: float | None = None
    """The share of the thresholded layers' weights that met a zero input in the decode steps."""

    def __str__(self) -> str:
        token_count = sum(map(len, self.tokens))
        speed = f"prefill {self.prefill_seconds:.3f} s"
        if self.tokens_per_s:
            speed += f", then {self.tokens_per_s:,.1f} tokens/s"
        lines = [f"{token_count:,} new token(s): {speed} ({self.loop})."]
        lines += describe_kernels(self.kernels)
        if self.activation_sparsity is not None:
            lines.append(
                f"The thresholds reached an activation sparsity of {self.activation_sparsity:.1%}."
            )
        return "\n".join(lines)


def describe_kernels(kernels: dict[str, str]) -> list[str]:
    """Return a line for each kernel, with the number and the kinds of the layers that it runs."""
    layers_by_kernel = defaultdict(list)
    for name, kernel in kernels.items():
        layers_by_kernel[kernel].append(name.rpartition(".")[2])
    return [
        f"{len(names):4} × {kernel} [{', '.join(dict.fromkeys(names))}]"
        for kernel, names in layers_by_kernel.items()
    ]


def generate(
    model: PreTrainedModel | str | Path,
    prompts: str | Sequence[str],
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    ignore_end: bool = False,
    stream: StreamCallback | None = None,
    tokenizer: PreTrainedTokenizerFast | None = None,
    compile: bool | None = None,
    thresholds: bool = True,
    chat: bool = False,
    system: str | None = None,
) -> Generation:
    """Continue each prompt, greedily unless `temperature`, `top_k` or `top_p` is set.

    Args:
        model: A model in memory, which runs as it is. Or a folder, a Hub name or a run, which is
            loaded with its pruned layers packed wherever that is faster, and its quantized ones
            as they are stored.
        prompts: One prompt, or a list that runs as one batch.
        max_new_tokens: The default is 128, or 1024 with `chat`, or what the context has room for.
        temperature: Sample at this temperature. 0 is greedy.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens whose probabilities add up to this.
        seed: Makes sampling repeatable.
        ignore_end: Whether to go on after an EOS token.
        stream: `stream(index, text)` is called with each new piece of a prompt's continuation.
        tokenizer: The default is the one beside the model's files.
        compile: Whether to compile the decoder layers. The default is to do so on a GPU.
        thresholds: Whether the model's activation thresholds apply to the new tokens.
        chat: Whether each prompt is a user's message, which goes through the chat template.
        system: With `chat`, the system message.
    """
    return load_and_generate(
        model,
        prompts,
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed),
        max_new_tokens=max_new_tokens,
        ignore_eos=ignore_end,
        stream=stream,
        tokenizer=tokenizer,
        compiled=compile,
        thresholds=thresholds,
        chat=chat,
        system=system,
    )


def load_and_generate(
    model: PreTrainedModel | str | Path,
    prompts: str | Sequence[str],
    sampling: Sampling,
    *,
    max_new_tokens: int | None,
    ignore_eos: bool,
    stream: StreamCallback | None,
    compiled: bool | None,
    thresholds: bool,
    chat: bool = False,
    system: str | None = None,
    tokenizer: PreTrainedTokenizerFast | None = None,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
    pack: PackMode = "if_faster",
) -> Generation:
    """Do the work of `generate`, with the further options of the command line.

    `device`, `dtype` and `pack` say how to load a model that is given by name. A bad request is
    refused before its weights are loaded.
    """
    device, dtype = resolve_device_and_dtype(device, dtype)
    if stream is not None and not callable(stream):
        raise UserError("stream must be a function of a prompt's index and a piece of text.")
    if system is not None and not chat:
        raise UserError("A system message needs a chat: add --chat, or chat=True in Python.")
    if isinstance(model, str | Path):
        source = model
        config = open_architecture(source)
    else:
        _check_causal_model(model)
        source = model.name_or_path or ""
        config = model.config
    tokenizer = _choose_tokenizer(tokenizer, source)
    earlier = start_chat(system) if chat else None
    request = make_request(prompts, max_new_tokens, tokenizer, config, chat=earlier)
    sampling.warn_of_unused_seed()
    if thresholds:
        read_thresholds(config)  # This raises if the record is damaged.

    if isinstance(model, str | Path):
        model = load_for_generate(
            source, device, dtype, pack=pack, batch=len(request.prompts), thresholds=thresholds
        )
    generator = TextGenerator(model, tokenizer, compiled=compiled, thresholds=thresholds)
    return generator.run(request, sampling, ignore_eos=ignore_eos, stream=stream)


def _check_causal_model(model: object) -> None:
    class_name = type(model).__name__
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        raise UserError(f"generate takes a causal language model or its name, not a {class_name}.")
    if model.config.is_encoder_decoder:
        raise UserError(f"{class_name} is not a causal language model.")


def _choose_tokenizer(tokenizer: object, source: str | Path) -> PreTrainedTokenizerFast:
    """Return the given tokenizer, or else the one beside the model's files."""
    if tokenizer is None:
        if not source:
            raise UserError("This model was not loaded from a folder, so pass its tokenizer.")
        tokenizer = open_tokenizer(source)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise UserError(
            f"The tokenizer must be a fast one of transformers, not a {type(tokenizer).__name__}."
        )
    return tokenizer


def _check_logits(logits: Tensor, dtype: torch.dtype) -> None:
    if not logits.amax(-1).isfinite().all():
        advice = " fp16 may have overflowed: try bf16." if dtype == torch.float16 else ""
        raise UserError(f"The model's logits are NaN or infinite.{advice}")


class TextGenerator:
    """Runs requests on a model that is ready, and keeps its compiled decoder between them."""

    def __init__(
        self, model: Any, tokenizer: Any, *, compiled: bool | None, thresholds: bool
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._compiled = compiled
        self._thresholds = applicable_thresholds(model) if thresholds else {}
        self._decoder: StaticDecoder | StockDecoder | None = None
        self._batch = 0
        self._length = 0

    def _decoder_for(self, batch: int, length: int) -> StaticDecoder | StockDecoder:
        """Return the last decoder if its KV cache is large enough, or else a new one."""
        if self._decoder is None or batch != self._batch or length > self._length:
            self._decoder = None  # Free its cache first.
            self._batch = batch
            # Doubling makes a growing conversation compile only a few times.
            limit = context_length(self._model.config) or 2 * length
            self._length = max(length, min(2 * self._length, limit))
            self._decoder = make_decoder(
                self._model, batch, self._length, self._compiled, self._thresholds
            )
        return self._decoder

    @explain_out_of_memory("Ask for fewer new tokens, or give fewer or shorter prompts.")
    def run(
        self,
        request: GenerationRequest,
        sampling: Sampling,
        *,
        ignore_eos: bool,
        stream: StreamCallback | None,
    ) -> Generation:
        """Run the decoding loop, and time it."""
        model = self._model
        ids, mask = request.left_padded(model.device)
        batch, prompt_length = ids.shape
        decoder = self._decoder_for(batch, prompt_length + request.new_tokens)
        eos_ids = (
            set() if ignore_eos else set(stop_tokens(self._tokenizer, model.generation_config))
        )
        continuations = [
            Continuation(
                self._tokenizer,
                request.preceding_tokens(index),
                eos_ids,
                None if stream is None else partial(stream, index),
            )
            for index in range(batch)
        ]
        sampler = sampling.make_sampler(model.device)
        arrival_times: list[float] = []  # When each step's tokens reached the host.

        def sample(logits: Tensor) -> Tensor:
            # The check needs a host sync, which costs nothing only for the first token.
            if not arrival_times:
                _check_logits(logits, model.dtype)
            return sampler(logits)

        def on_tokens(tokens: list[int]) -> bool:
            arrival_times.append(time.perf_counter())
            for continuation, token in zip(continuations, tokens, strict=True):
                continuation.add(token)
            return all(continuation.ended for continuation in continuations)

        start_time = now(model.device)
        decoder.run(ids, mask, request.new_tokens, sample, on_tokens)
        # After an early stop, one more step may still run in the graph's memory. Wait for it.
        now(model.device)
        for continuation in continuations:
            continuation.flush()

        later_tokens = sum(len(continuation.tokens) - 1 for continuation in continuations)
        decode_seconds = arrival_times[-1] - arrival_times[0]
        return Generation(
            texts=[continuation.text for continuation in continuations],
            tokens=[continuation.tokens for continuation in continuations],
            ended=[continuation.ended for continuation in continuations],
            prefill_seconds=arrival_times[0] - start_time,
            tokens_per_s=later_tokens / decode_seconds if later_tokens else None,
            loop=str(decoder),
            kernels=describe_layers(model, batch, self._thresholds),
            activation_sparsity=decoder.activation_sparsity(),
        )

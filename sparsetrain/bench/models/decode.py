"""`sparsetrain bench decode`: a sparse model beside its dense self, in the same decoding loop.

Both sides follow one text that the dense model sampled, so their logits can be compared. The
reference for both is stock `forward` without a KV cache.
"""

import gc
import statistics
import time
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.bench.models.random_models import (
    RandomModel,
    pack_rounded_layers,
    threshold_after_prompt,
)
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import now, peak_memory
from sparsetrain.inference.decoder import StaticCacheUnsupportedError, StaticDecoder
from sparsetrain.inference.evaluate import context_length
from sparsetrain.inference.packing.prepare import (
    describe_layers,
    load_on_cpu,
    prepare_for_decode,
    require_something_to_skip,
)
from sparsetrain.inference.packing.quantized_layers import can_stay_packed
from sparsetrain.inference.request import Sampling
from sparsetrain.models.patching import find_relu_ffns
from sparsetrain.models.quantized import dequantize
from sparsetrain.models.thresholds import applicable_thresholds
from sparsetrain.runs.opening import open_architecture, open_model

_CHECKED_STEPS = 5
# If the dense side's own error is larger than this, it is no yardstick for the sparse side's.
_MAX_DENSE_ERROR = 0.1
_COLUMNS = {
    "model": ("model", "{}"),
    "ms_per_step": ("ms a step", "{:.3f}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
    "prefill_ms": ("prefill ms", "{:.1f}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
    "logit_error": ("logit error", "{:.1e}"),
    "loop": ("loop", "{}"),
}


class DecodeWorkload(NamedTuple):
    """What each side of the benchmark decodes, and how often."""

    batch: int
    prompt_tokens: int
    new_tokens: int
    rounds: int
    compiled: bool

    @property
    def length(self) -> int:
        """The tokens of a prompt and its continuation together."""
        return self.prompt_tokens + self.new_tokens

    @property
    def checked_steps(self) -> list[int]:
        """The steps whose logits are compared: the first, the last, and some between them."""
        last_step = self.new_tokens - 1
        intervals = _CHECKED_STEPS - 1
        return sorted({last_step * index // intervals for index in range(_CHECKED_STEPS)})


class _TimedRound(NamedTuple):
    """The result of one prefill and its decode steps."""

    prefill_seconds: float
    decode_seconds: float
    logits: Tensor
    """[checked steps, batch, vocabulary], in fp32 on the CPU."""


class _DecodeMeasurement(NamedTuple):
    """The result of timing one side."""

    row: dict[str, Any]
    text: Tensor
    """[batch, length]: the tokens that the model followed."""
    logits: Tensor
    """The checked logits of the last round."""
    activation_sparsity: float | None


def _load_model(
    source: str | RandomModel,
    is_quantized: bool,
    workload: DecodeWorkload,
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    if isinstance(source, RandomModel):
        return source.build(workload.length, device, dtype)
    model = open_model(source, "cpu", dtype)
    return dequantize(model, source) if is_quantized else model


def _pack_quantized_layers(model: Any, source: str | RandomModel) -> Any:
    """Return the packed form of `model`, whose quantized weights are expanded."""
    if isinstance(source, RandomModel):
        assert source.bits
        pack_rounded_layers(model, source.bits)
        return model
    return load_on_cpu(source, model.dtype)


def _check_context(architecture: PreTrainedConfig, workload: DecodeWorkload) -> None:
    context = context_length(architecture)
    if context is not None and workload.length > context:
        raise UserError(
            f"--prompt-tokens and --new-tokens add up to {workload.length:,}, "
            f"but the context is {context:,}."
        )


def _make_decoder(
    model: Any, workload: DecodeWorkload, thresholds: dict[str, float]
) -> StaticDecoder:
    try:
        return StaticDecoder(model, workload.batch, workload.length, workload.compiled, thresholds)
    except StaticCacheUnsupportedError as error:
        raise UserError(
            f"This benchmark needs a static KV cache, which the model cannot have: {error}."
        ) from error


def _sample_text(model: Any, decoder: StaticDecoder, workload: DecodeWorkload) -> Tensor:
    """Sample [batch, length] tokens, on which neurons fire as on text that the model expects."""
    bos_id = getattr(model.config.get_text_config(), "bos_token_id", None) or 0
    steps = [[bos_id] * workload.batch]

    def on_tokens(tokens: list[int]) -> bool:
        steps.append(tokens)
        return False

    prompts = torch.full((workload.batch, 1), bos_id, device=model.device)
    sample = Sampling(temperature=1.0, seed=0).make_sampler(model.device)
    decoder.run(prompts, torch.ones_like(prompts), workload.length - 1, sample, on_tokens)
    return torch.tensor(steps, device=model.device).T


def _reference_pass(
    model: Any, text: Tensor, workload: DecodeWorkload, thresholds: dict[str, float]
) -> tuple[Tensor, list[float]]:
    """Run stock `forward` without a KV cache, on one sequence at a time.

    Returns:
        The logits [checked steps, batch, vocabulary], and the mean non-zeros per new token of each
        call of a ReLU FFN.
    """
    nonzeros: list[float] = []

    def count_nonzeros(down_proj: Any, args: tuple[Tensor, ...]) -> None:
        hidden = args[0].flatten(0, -2)[workload.prompt_tokens :]
        nonzeros.append((hidden != 0).sum(1).float().mean().item())

    def mask_input(threshold: float, layer: Any, args: tuple[Tensor, ...]) -> Tensor:
        return threshold_after_prompt(args[0], workload.prompt_tokens, threshold)

    hooks = []
    for ffn in find_relu_ffns(model).values():
        _, _, down_proj = ffn.linears
        hooks.append(down_proj.register_forward_pre_hook(count_nonzeros))
    for name, threshold in thresholds.items():
        layer = model.get_submodule(name)
        hooks.append(layer.register_forward_pre_hook(partial(mask_input, threshold)))

    positions = [workload.prompt_tokens - 1 + step for step in workload.checked_steps]
    logits = [
        model(input_ids=sequence[None], use_cache=False).logits[0, positions].float().cpu()
        for sequence in text
    ]
    for hook in hooks:
        hook.remove()
    return torch.stack(logits).transpose(0, 1), nonzeros


def _time_round(decoder: StaticDecoder, text: Tensor, workload: DecodeWorkload) -> _TimedRound:
    """Time one request, in which the decoder is made to follow `text`."""
    prompts = text[:, : workload.prompt_tokens]
    forced_tokens = enumerate(text[:, workload.prompt_tokens :].T.contiguous())
    checked_steps = workload.checked_steps
    checked_logits = []
    arrival_times = []

    def force_tokens(logits: Tensor) -> Tensor:
        step, tokens = next(forced_tokens)
        logits.argmax(-1)  # The result is unused, but greedy decoding would pay for it.
        if step in checked_steps:
            checked_logits.append(logits)
        return tokens

    def on_tokens(tokens: list[int]) -> bool:
        arrival_times.append(time.perf_counter())
        return False

    start_time = now(text.device)
    decoder.run(prompts, torch.ones_like(prompts), workload.new_tokens, force_tokens, on_tokens)
    return _TimedRound(
        prefill_seconds=arrival_times[0] - start_time,
        decode_seconds=arrival_times[-1] - arrival_times[0],
        logits=torch.stack(checked_logits).float().cpu(),
    )


def _measure(
    model: Any,
    workload: DecodeWorkload,
    *,
    thresholds: dict[str, float],
    text: Tensor | None,
    baseline_bytes: int,
) -> _DecodeMeasurement:
    """Time one side on `text`, or on a text that it samples first if that is None.

    The peak memory counts the weights, the KV cache, the graph and a prefill. It leaves out
    `baseline_bytes`, which were allocated before the benchmark began.
    """
    device = model.device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    decoder = _make_decoder(model, workload, thresholds)
    if text is None:
        text = _sample_text(model, decoder, workload)
    prompts = text[:, : workload.prompt_tokens]
    decoder.prefill(prompts, torch.ones_like(prompts))  # This warms up the prefill's kernels.

    rounds = [_time_round(decoder, text, workload) for _ in range(workload.rounds)]
    decode_seconds = statistics.median(timed.decode_seconds for timed in rounds)
    step_seconds = decode_seconds / (workload.new_tokens - 1)
    row: dict[str, Any] = {
        "ms_per_step": step_seconds * 1e3,
        "tokens_per_s": workload.batch / step_seconds,
        "loop": str(decoder),
        # The host bounds a short prefill, and whatever else runs on it can only add time.
        "prefill_ms": min(timed.prefill_seconds for timed in rounds) * 1e3,
    }
    activation_sparsity = decoder.activation_sparsity()
    if device.type == "cuda":  # A CPU process has only one peak, which cannot be reset.
        row["peak_memory_gib"] = (peak_memory(device) - baseline_bytes) / 2**30
    return _DecodeMeasurement(row, text, rounds[-1].logits, activation_sparsity)


def _logit_error(logits: Tensor, reference: Tensor) -> float:
    """Return the worst step's error, relative to the spread of that step's reference logits."""
    errors = (logits - reference).flatten(1).norm(dim=1)
    spreads = (reference - reference.mean(-1, keepdim=True)).flatten(1).norm(dim=1)
    return (errors / spreads).max().item()


def _compare_rows(
    dense: dict[str, Any], sparse: dict[str, Any], workload: DecodeWorkload
) -> dict[str, Any]:
    """Return the ratios between the two sides' times and peak memory."""

    def request_ms(row: dict[str, Any]) -> float:
        return row["prefill_ms"] + (workload.new_tokens - 1) * row["ms_per_step"]

    ratios = {
        "speedup": dense["ms_per_step"] / sparse["ms_per_step"],
        "speedup_with_prefill": request_ms(dense) / request_ms(sparse),
        "prefill_slowdown": sparse["prefill_ms"] / dense["prefill_ms"],
    }
    if "peak_memory_gib" in dense:
        ratios["memory_ratio"] = sparse["peak_memory_gib"] / dense["peak_memory_gib"]
    return ratios


def _describe_setup(
    source: str | RandomModel, workload: DecodeWorkload, dtype: torch.dtype
) -> dict[str, Any]:
    setup = source.describe() if isinstance(source, RandomModel) else {"weights": source}
    return setup | {
        "dtype": str(dtype).removeprefix("torch."),
        "batch": workload.batch,
        "prompt_tokens": workload.prompt_tokens,
        "new_tokens": workload.new_tokens,
    }


@torch.no_grad()
@explain_out_of_memory("Lower --batch, or choose a smaller model.")
def bench_decode(
    source: str | RandomModel, workload: DecodeWorkload, device: torch.device, dtype: torch.dtype
) -> BenchmarkReport:
    """Time a model dense and then sparse, and check the logits of both sides.

    Only one side is in memory at a time. Both fuse q, k and v, and gate and up outside sparse FFNs.
    """
    if isinstance(source, RandomModel):
        is_quantized = bool(source.bits)
    else:
        architecture = open_architecture(source)
        _check_context(architecture, workload)
        is_quantized = can_stay_packed(architecture)
    gc.collect()
    baseline_bytes = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0

    with progress("Measuring", 2) as bar:
        bar.update(0, "dense")
        model = _load_model(source, is_quantized, workload, device, dtype)
        if not is_quantized:
            require_something_to_skip(model)
        prepare_for_decode(model, device, pack="never")
        dense = _measure(model, workload, thresholds={}, text=None, baseline_bytes=baseline_bytes)
        text = dense.text

        # Rounding moves inputs across a threshold, so two correct runs differ by more than without
        # one. The yardstick for the sparse side's error is then the dense model with masked inputs.
        thresholds = applicable_thresholds(model)
        yardstick_logits = dense.logits
        if thresholds:
            decoder = _make_decoder(model, workload._replace(compiled=False), thresholds)
            yardstick_logits = _time_round(decoder, text, workload).logits
            del decoder
        del model
        gc.collect()

        bar.update(1, "sparse")
        model = _load_model(source, is_quantized, workload, device, dtype).to(device)
        dense_reference, nonzeros = _reference_pass(model, text, workload, {})
        sparse_reference = dense_reference
        if thresholds:
            sparse_reference, _ = _reference_pass(model, text, workload, thresholds)
        if is_quantized:
            model = _pack_quantized_layers(model, source)
        prepare_for_decode(model, device, strict=is_quantized, batch=workload.batch)
        gc.collect()
        sparse = _measure(
            model, workload, thresholds=thresholds, text=text, baseline_bytes=baseline_bytes
        )

    dense_error = _logit_error(dense.logits, dense_reference)
    sparse_error = _logit_error(sparse.logits, sparse_reference)
    yardstick_error = _logit_error(yardstick_logits, sparse_reference)
    allowed_error = 2 * yardstick_error + 8 * torch.finfo(dtype).eps + 1e-4
    logits_agree = dense_error <= _MAX_DENSE_ERROR and sparse_error <= allowed_error

    setup = _describe_setup(source, workload, dtype)
    setup["kernels"] = dict(Counter(describe_layers(model, workload.batch, thresholds).values()))
    rows = [
        {"model": "dense", **dense.row, "logit_error": dense_error},
        {"model": "sparse", **sparse.row, "logit_error": sparse_error},
    ]
    summary = _compare_rows(dense.row, sparse.row, workload)
    if nonzeros:
        summary["nonzeros"] = statistics.mean(nonzeros)
    if thresholds:
        summary["activation_sparsity"] = sparse.activation_sparsity
        summary["masked_logit_error"] = yardstick_error
        summary["logit_change"] = _logit_error(dense_reference, sparse_reference)
    columns = {key: column for key, column in _COLUMNS.items() if key in rows[0]}
    failure = None if logits_agree else "the logits differ"
    return BenchmarkReport(device, setup, columns, rows, summary, failure)

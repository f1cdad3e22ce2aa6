"""Decoding with packed layers and sparse blocks, beside the dense model in the same loop."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.bench.harness import Report
from sparsetrain.bench.models.random_models import RandomModel, after_prompt
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explaining_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import now, peak_memory
from sparsetrain.inference.decoder import Decoder, NotStatic
from sparsetrain.inference.evaluate import context_length
from sparsetrain.inference.packing.prepare import (
    arrange,
    describe_layers,
    require_something_to_skip,
)
from sparsetrain.inference.request import Sampling
from sparsetrain.models.patching import relu_blocks
from sparsetrain.models.thresholding import thresholds_of
from sparsetrain.runs.opening import open_architecture, open_model

_CHECKED_STEPS = 5
_LARGEST_ERROR = 0.1  # of the dense side, beyond which it is no yardstick
_COLUMNS = {
    "model": ("model", "{}"),
    "ms_per_step": ("ms a step", "{:.3f}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
    "prefill_ms": ("prefill ms", "{:.1f}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
    "logit_error": ("logit error", "{:.1e}"),
    "loop": ("loop", "{}"),
}


class Work(NamedTuple):
    batch: int
    prompt_tokens: int
    new_tokens: int
    rounds: int
    compiled: bool

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def checked(self) -> list[int]:
        """The new tokens whose logits are compared: the first, the last, and some between."""
        return sorted(
            {(self.new_tokens - 1) * at // (_CHECKED_STEPS - 1) for at in range(_CHECKED_STEPS)}
        )


def _own_text(model: Any, decoder: Decoder, work: Work) -> Tensor:
    """Sampled, so that the neurons fire as on text that the model expects. Both sides are then made to follow it."""
    start = getattr(model.config.get_text_config(), "bos_token_id", None) or 0
    rows, first = [[start] * work.batch], torch.full((work.batch, 1), start, device=model.device)
    choose = Sampling(temperature=1.0, seed=0).chooser(model.device)
    decoder.run(
        first,
        torch.ones_like(first),
        work.length - 1,
        choose,
        lambda tokens: bool(rows.append(tokens)),  # type: ignore[func-returns-value]
    )
    return torch.tensor(rows, device=model.device).T


def _plain_pass(
    model: Any, text: Tensor, work: Work, thresholds: dict[str, float]
) -> tuple[Tensor, list[float]]:
    """Stock `forward` without a cache: the logits to compare with, and the non-zeros a token of each ReLU block."""
    nonzeros: list[float] = []

    def count(down: Any, args: tuple[Tensor, ...]) -> None:
        nonzeros.append(
            (args[0].flatten(0, -2)[work.prompt_tokens :] != 0).sum(1).float().mean().item()
        )

    def cut(name: str, layer: Any, args: tuple[Tensor, ...]) -> Tensor:
        return after_prompt(args[0], work.prompt_tokens, thresholds[name])

    hooks = [
        site.linears[2].register_forward_pre_hook(count) for site in relu_blocks(model).values()
    ]
    hooks += [
        model.get_submodule(name).register_forward_pre_hook(partial(cut, name))
        for name in thresholds
    ]
    places = [work.prompt_tokens - 1 + step for step in work.checked]
    logits = torch.stack(
        [
            model(input_ids=row[None], use_cache=False).logits[0, places].float().cpu()
            for row in text
        ]
    )
    for hook in hooks:
        hook.remove()
    return logits.transpose(0, 1), nonzeros


def _round(decoder: Decoder, text: Tensor, work: Work) -> tuple[float, float, Tensor]:
    """Return the seconds until the first token and after it, and the logits to check."""
    prompts, checked = text[:, : work.prompt_tokens], work.checked
    forced, kept = enumerate(text[:, work.prompt_tokens :].T.contiguous()), []

    def choose(logits: Tensor) -> Tensor:
        step, tokens = next(forced)
        logits.argmax(-1)  # what greedy decoding costs
        if step in checked:
            kept.append(logits)
        return tokens

    def take(tokens: list[int]) -> bool:
        times.append(time.perf_counter())
        return False

    times = [now(text.device)]
    decoder.run(prompts, torch.ones_like(prompts), work.new_tokens, choose, take)
    return times[1] - times[0], times[-1] - times[1], torch.stack(kept).float().cpu()


def _decoder(model: Any, work: Work, thresholds: dict[str, float]) -> Decoder:
    try:
        return Decoder(model, work.batch, work.length, work.compiled, thresholds)
    except NotStatic as error:
        raise UserError(
            f"This benchmark needs a static cache, which the model cannot have: {error}."
        ) from error


def _measure(
    model: Any, work: Work, thresholds: dict[str, float], text: Tensor | None, left_over: int
) -> tuple[dict[str, Any], Tensor, Tensor]:
    """Memory counts the weights, the cache, the graph and a prefill."""
    device = model.device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    decoder = _decoder(model, work, thresholds)
    text = _own_text(model, decoder, work) if text is None else text
    decoder.prefill(text[:, : work.prompt_tokens], torch.ones_like(text[:, : work.prompt_tokens]))
    prefills, decodes, logits = zip(
        *(_round(decoder, text, work) for _ in range(work.rounds)), strict=True
    )
    step = statistics.median(decodes) / (work.new_tokens - 1)
    row: dict[str, Any] = {
        "ms_per_step": step * 1e3,
        "tokens_per_s": work.batch / step,
        "loop": str(decoder),
    }
    row |= {"prefill_ms": statistics.median(prefills) * 1e3}
    if thresholds:
        row["activation_sparsity"] = decoder.activation_sparsity()
    if device.type == "cuda":  # a process has only one peak
        row["peak_memory_gib"] = (peak_memory(device) - left_over) / 2**30
    return row, text, logits[-1]


def _error(logits: Tensor, wanted: Tensor) -> float:
    """Of the worst step, against the spread of its logits."""
    spread = wanted - wanted.mean(-1, keepdim=True)
    return ((logits - wanted).flatten(1).norm(dim=1) / spread.flatten(1).norm(dim=1)).max().item()


def _summary(dense: dict[str, Any], sparse: dict[str, Any], work: Work) -> dict[str, float]:
    whole = [
        row["prefill_ms"] + (work.new_tokens - 1) * row["ms_per_step"] for row in (dense, sparse)
    ]
    summary = {
        "speedup": dense["ms_per_step"] / sparse["ms_per_step"],
        "speedup_with_prefill": whole[0] / whole[1],
    }
    summary["prefill_slowdown"] = sparse["prefill_ms"] / dense["prefill_ms"]
    if "peak_memory_gib" in dense:
        summary["memory_ratio"] = sparse["peak_memory_gib"] / dense["peak_memory_gib"]
    return summary


def _maker(
    subject: str | RandomModel, work: Work, device: torch.device, dtype: torch.dtype
) -> Callable[[], Any]:
    if isinstance(subject, RandomModel):
        return lambda: subject.build(work.length, device, dtype)
    if work.length > (context := context_length(open_architecture(subject)) or work.length):
        raise UserError(
            f"--prompt-tokens and --new-tokens add up to {work.length:,}, but the context is {context:,}."
        )
    return lambda: open_model(subject, "cpu", dtype)


@torch.no_grad()
@explaining_out_of_memory("Lower --batch, or choose a smaller model.")
def bench_decode(
    subject: str | RandomModel, work: Work, device: torch.device, dtype: torch.dtype
) -> Report:
    """The sides are in memory one after the other. Both have q, k and v in one product, and gate and up if dense."""
    make = _maker(subject, work, device, dtype)
    gc.collect()
    left_over = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    with progress("Measuring", 2) as bar:
        bar.update(0, "dense")
        require_something_to_skip(model := make())
        arrange(model, device, dense_because="it is the baseline", relu=False)
        dense, text, dense_logits = _measure(model, work, {}, None, left_over)
        masked_logits = dense_logits
        if thresholds := thresholds_of(model):
            masked_logits = _round(
                _decoder(model, work._replace(compiled=False), thresholds), text, work
            )[2]
        del model
        gc.collect()
        bar.update(1, "sparse")
        plain, nonzeros = _plain_pass(model := make().to(device), text, work, {})
        wanted = _plain_pass(model, text, work, thresholds)[0] if thresholds else plain
        arrange(model, device, batch=work.batch)
        gc.collect()
        sparse, _, sparse_logits = _measure(model, work, thresholds, text, left_over)
    dense = {"model": "dense"} | dense | {"logit_error": _error(dense_logits, plain)}
    sparse = {"model": "sparse"} | sparse | {"logit_error": _error(sparse_logits, wanted)}
    yardstick = _error(masked_logits, wanted)
    allowed = 2 * yardstick + 8 * torch.finfo(dtype).eps + 1e-4
    agree = dense["logit_error"] <= _LARGEST_ERROR and sparse["logit_error"] <= allowed
    setup: dict[str, Any] = {"weights": subject}
    if isinstance(subject, RandomModel):
        shape = subject.shape
        setup = {"weights": "random", "shape": f"{shape.layers} × {shape.hidden} × {shape.neurons}"}
        setup |= {"sparsity": subject.sparsity} if subject.sparsity else {}
    setup |= {"dtype": str(dtype).removeprefix("torch."), "batch": work.batch}
    setup |= {"prompt_tokens": work.prompt_tokens, "new_tokens": work.new_tokens}
    setup["kernels"] = dict(Counter(describe_layers(model, work.batch, thresholds).values()))
    summary = _summary(dense, sparse, work) | (
        {"nonzeros": statistics.mean(nonzeros)} if nonzeros else {}
    )
    if (
        thresholds
    ):  # rounding moves inputs across them, so two sound runs differ by more than without
        summary |= {
            "activation_sparsity": sparse.pop("activation_sparsity"),
            "masked_logit_error": yardstick,
        }
        summary["logit_change"] = _error(plain, wanted)
    columns = {key: column for key, column in _COLUMNS.items() if key in dense}
    return Report(
        device, setup, columns, [dense, sparse], summary, None if agree else "the logits differ"
    )

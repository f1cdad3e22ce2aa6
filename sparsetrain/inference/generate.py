"""Continue a batch of prompts, and say how fast that was and what ran."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.devices import explaining_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import now
from sparsetrain.inference.continuation import Continuation
from sparsetrain.inference.packing.prepare import describe_layers
from sparsetrain.inference.request import Request, Sampling
from sparsetrain.inference.stock_decoder import make_decoder
from sparsetrain.models.thresholding import thresholds_of

Stream = Callable[[int, str], object]


@dataclass(frozen=True, kw_only=True)
class Generation:
    texts: list[str]
    """What follows each prompt."""
    tokens: list[list[int]]
    """The same as ids, an end token included."""
    ended: list[bool]
    """Whether each stopped at an end token."""
    prefill_seconds: float
    """Until the first tokens."""
    tokens_per_s: float | None
    """Of the later tokens, over the whole batch. None if there were none."""
    loop: str
    """Such as `static cache, compiled blocks, CUDA graph`."""
    kernels: dict[str, str]
    """What computed each layer in a decoding step."""
    activation_sparsity: float | None = None
    """The share of the thresholded layers' weights that met a zero in those steps. None without thresholds."""

    def __str__(self) -> str:
        """The report, without the texts."""
        layers = defaultdict(list)
        for name, kernel in self.kernels.items():
            layers[kernel].append(name.rpartition(".")[2])
        lines = [
            f"{len(names):4} × {kernel} [{', '.join(dict.fromkeys(names))}]"
            for kernel, names in layers.items()
        ]
        speed = f", then {self.tokens_per_s:,.1f} tokens/s" if self.tokens_per_s else ""
        if self.activation_sparsity is not None:
            lines.append(
                f"The thresholds reached an activation sparsity of {self.activation_sparsity:.1%}."
            )
        total = sum(map(len, self.tokens))
        return "\n".join(
            [
                f"{total:,} new token(s): prefill {self.prefill_seconds:.3f} s{speed} ({self.loop}).",
                *lines,
            ]
        )


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    return set() if ends is None else {ends} if isinstance(ends, int) else set(ends)


@explaining_out_of_memory("Ask for fewer new tokens, or give fewer or shorter prompts.")
def continue_prompts(
    model: Any,
    tokenizer: Any,
    request: Request,
    sampling: Sampling,
    *,
    ignore_end: bool,
    compiled: bool | None,
    stream: Stream | None,
    thresholds: bool,
) -> Generation:
    ids, mask = request.padded(model.device)
    applied = thresholds_of(model) if thresholds else {}
    decoder = make_decoder(model, len(ids), ids.shape[1] + request.new_tokens, compiled, applied)
    ends = set() if ignore_end else end_tokens(model, tokenizer)
    rows = [
        Continuation(tokenizer, prompt, ends, None if stream is None else partial(stream, index))
        for index, prompt in enumerate(request.prompts)
    ]
    sample, times = sampling.chooser(model.device), [now(model.device)]

    def choose(logits: Tensor) -> Tensor:
        if (
            len(times) == 1 and not logits.amax(-1).isfinite().all()
        ):  # only here is the host waiting anyway
            advice = " fp16 may have overflowed: try bf16." if model.dtype == torch.float16 else ""
            raise UserError(f"The model's logits are NaN or infinite.{advice}")
        return sample(logits)

    def take(tokens: list[int]) -> bool:
        times.append(time.perf_counter())
        for row, token in zip(rows, tokens, strict=True):
            row.add(token)
        return all(row.ended for row in rows)

    decoder.run(ids, mask, request.new_tokens, choose, take)
    now(model.device)  # a step may still be running in the graph's memory
    for row in rows:
        row.finish()
    later = sum(len(row.tokens) - 1 for row in rows)
    return Generation(
        texts=[row.text for row in rows],
        tokens=[row.tokens for row in rows],
        ended=[row.ended for row in rows],
        prefill_seconds=times[1] - times[0],
        tokens_per_s=later / (times[-1] - times[1]) if later else None,
        loop=str(decoder),
        kernels=describe_layers(model, len(ids), applied),
        activation_sparsity=decoder.activation_sparsity(),
    )

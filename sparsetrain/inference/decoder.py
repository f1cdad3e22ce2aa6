"""Token after token over a static cache, each step replayed from a CUDA graph."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.cuda_graphs import Inputs, forbid_host_sync, replayed
from sparsetrain.common.devices import is_out_of_memory
from sparsetrain.common.errors import FallbackWarning, first_line
from sparsetrain.compat import torch_internals, transformers_internals
from sparsetrain.inference.cache import KVCache, plain_depth
from sparsetrain.inference.step_model import StepModel, in_eval_mode, step_model

Choose = Callable[[Tensor], Tensor]
"""From logits [batch, vocabulary] to tokens [batch], on the device."""
Take = Callable[[list[int]], bool]
"""Is given each step's tokens, and says whether to stop."""

_LENGTH_STEP = 128  # caches of about the same length share their compiled code
_COMPILED_GRAPHS = 256


class NotStatic(Exception):
    """The model cannot decode over a static cache. The message says why."""


def _reason(error: Exception) -> str:
    """For a fallback's report. Running out of memory is no reason to fall back."""
    if isinstance(error, RuntimeError) and is_out_of_memory(error):
        raise error
    return (first_line(error) or type(error).__name__).rstrip(".")


def _obstacle(model: Any, depth: int) -> str | None:
    text = model.config.get_text_config()
    if transformers_internals.has_recurrent_state(model) or not depth:
        return "its cache does more than keep keys and values"
    has_backends = transformers_internals.supports_attention_backends(model)
    if not has_backends or "position_ids" not in inspect.signature(model.forward).parameters:
        return f"{type(model).__name__} has an attention of its own"
    if (attention := transformers_internals.attention_implementation(text)) not in (
        "sdpa",
        "eager",
    ):
        return f"its attention is {attention}, not sdpa"
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "its rotary tables change with the length"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it lies on several devices"
    return None


def _fetching(tokens: Tensor) -> Callable[[], list[int]]:
    """Start a copy to the host. The result waits for that copy alone, not for what is queued after it."""
    if not tokens.is_cuda:
        return tokens.tolist
    host, copied = tokens.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tokens.device))

    def wait() -> list[int]:
        copied.synchronize()
        return host.tolist()

    return wait


class Decoder:
    """For batches of `batch` prompts, padded on the left, that grow to at most `length` tokens.

    `thresholds` apply to the steps, and not to the prompts.
    """

    _stepper: StepModel
    _replay: Callable[[Inputs], Tensor] | None = None

    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        batch: int,
        length: int,
        compiled: bool,
        thresholds: dict[str, float] | None = None,
    ) -> None:
        self._model, self.compiled, thresholds = in_eval_mode(model), False, thresholds or {}
        taken = inspect.signature(model.forward).parameters
        self._options: dict[str, Any] = {"use_cache": True} | (
            {"logits_to_keep": 1} if "logits_to_keep" in taken else {}
        )
        length, device = length + -length % _LENGTH_STEP, model.device
        self._visible = torch.ones(batch, length, dtype=torch.bool, device=device)
        self._padding = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self._example = {"tokens": torch.zeros(batch, dtype=torch.long, device=device)}
        try:
            depth = plain_depth(model) or 0
            if obstacle := _obstacle(model, depth):
                raise NotStatic(obstacle)
            self._cache = KVCache(depth, length, device)
            self._options["cache" if "cache" in taken else "past_key_values"] = (
                self._cache
            )  # renamed after 5.17
            self._read_prompts(self._example["tokens"][:, None], self._visible[:, :1].long())
            self._try(step_model(model, self._cache, False, thresholds))
        except Exception as error:
            raise NotStatic(_reason(error)) from error
        plain = self._stepper
        if compiled:
            with (
                self._or_else("run uncompiled"),
                torch_internals.dynamo_options(recompile_limit=_COMPILED_GRAPHS),
            ):
                self._try(step_model(model, self._cache, True, thresholds))
                self.compiled = True
        self._stepper = self._stepper if self.compiled else plain
        if device.type == "cuda":
            with self._or_else("run without a CUDA graph"):
                with forbid_host_sync():
                    self._try(self._stepper)
                self._replay = replayed(self._step, self._example)

    @property
    def graphed(self) -> bool:
        return self._replay is not None

    @contextlib.contextmanager
    def _or_else(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # from the compiler, the driver, or the model's own code
            warnings.warn(
                f"Decoding steps {outcome}: {_reason(error)}.", FallbackWarning, stacklevel=1
            )

    def _try(self, stepper: StepModel) -> None:
        self._stepper = stepper
        self._cache.end_prompt(1)
        self._step(self._example)

    def _step(self, inputs: Inputs) -> Tensor:
        """What the graph holds."""
        logits = self._stepper.twin(
            input_ids=inputs["tokens"][:, None],
            attention_mask=self._visible,
            position_ids=self._cache.position - self._padding,
            **self._options,
        ).logits
        self._cache.position.add_(1)
        return logits[:, -1]

    @torch.no_grad()
    def prefill(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Start again from these prompts, and return the logits of their next tokens."""
        self._stepper.thresholds.start_counting()
        return self._read_prompts(ids, mask)

    def _read_prompts(self, ids: Tensor, mask: Tensor) -> Tensor:
        self._visible.fill_(True)[:, : ids.shape[1]] = mask != 0
        self._padding.copy_((mask == 0).sum(1, keepdim=True))
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        self._cache.begin_prompt()
        output = self._model(
            input_ids=ids, attention_mask=mask, position_ids=positions, **self._options
        )
        self._cache.end_prompt(ids.shape[1])
        return output.logits[:, -1]

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        return (self._replay or self._step)({"tokens": tokens})

    def run(self, ids: Tensor, mask: Tensor, count: int, choose: Choose, take: Take) -> None:
        """With a graph, the host reads each token while the GPU computes the next, so the GPU never waits."""
        logits = self.prefill(ids, mask)
        for left in reversed(range(count)):
            tokens = choose(logits)
            fetch = _fetching(tokens)
            if left and self.graphed:
                logits = self.step(tokens)
            if take(fetch()):
                return
            if left and not self.graphed:
                logits = self.step(tokens)

    def activation_sparsity(self) -> float | None:
        """In the steps since the last prompts."""
        return self._stepper.thresholds.sparsity()

    def __str__(self) -> str:
        parts = {"static cache": True, "compiled blocks": self.compiled, "CUDA graph": self.graphed}
        return ", ".join(part for part, used in parts.items() if used)

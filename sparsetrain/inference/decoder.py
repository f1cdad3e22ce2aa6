"""The decoding loop: one prefill, and then one decode step for each new token.

`StaticDecoder` uses a static KV cache, and on a GPU replays each step from a CUDA graph.
`StockDecoder` runs the same interface on `model.generate`, for models that cannot use such a cache.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from sparsetrain.common.arithmetic import round_up
from sparsetrain.common.cuda_graphs import Inputs, capture_graph, forbid_host_sync
from sparsetrain.common.devices import is_out_of_memory
from sparsetrain.common.errors import FallbackWarning, first_line, traceback_if_wanted
from sparsetrain.compat import torch_internals, transformers_internals
from sparsetrain.inference.kv_cache import KVCache, count_cache_layers
from sparsetrain.inference.step_model import (
    StepModel,
    StepThresholds,
    make_step_model,
    shallow_eval_copy,
)

Sampler = Callable[[Tensor], Tensor]
"""Chooses the next tokens [batch] from logits [batch, vocabulary], on the device."""

TokenCallback = Callable[[list[int]], bool]
"""Receives each step's tokens on the host, and returns whether to stop."""

# The cache's length is rounded up to this, so that similar requests share their compiled code.
_CACHE_LENGTH_MULTIPLE = 128
_MAX_COMPILED_GRAPHS = 256
_KERNELS = "sparsetrain.kernels."
_OPS = "sparsetrain.ops."


class StaticCacheUnsupportedError(Exception):
    """The model cannot decode over a static KV cache. The message says why."""


def _fallback_reason(error: Exception, own_packages: tuple[str, ...]) -> str:
    """Return the error as a reason to fall back, or raise it if no slower path would mend it.

    That is so for running out of memory, and for an error inside one of `own_packages`.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    if is_out_of_memory(error) or any(module.startswith(own_packages) for module in modules):
        raise error
    if isinstance(error, StaticCacheUnsupportedError):
        return str(error)
    summary = ": ".join(filter(None, [type(error).__name__, first_line(error).rstrip(".")]))
    return summary + traceback_if_wanted(error)


@contextlib.contextmanager
def _warn_on_failure(consequence: str, own_packages: tuple[str, ...] = ()) -> Iterator[None]:
    """Turn the failure of an optional speed-up into a warning. See `_fallback_reason`."""
    try:
        yield
    except Exception as error:  # It may come from the compiler, the driver or the model's code.
        message = f"Decode steps {consequence}: {_fallback_reason(error, own_packages)}."
        warnings.warn(message, FallbackWarning, stacklevel=1)


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA from choosing cuDNN, as it does on Hopper, where the lengths change in every step.

    cuDNN builds a plan for each new shape, which takes longer than a whole decode step.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def static_cache_unsupported_reason(model: Any) -> str | None:
    """Return why the model cannot use a `KVCache`, or None if nothing is known against it."""
    config = model.config.get_text_config()
    if transformers_internals.has_recurrent_state(model) or not count_cache_layers(model):
        return "its cache does more than keep keys and values"
    if (
        not transformers_internals.supports_attention_backends(model)
        or "position_ids" not in inspect.signature(model.forward).parameters
    ):
        return f"{type(model).__name__} has an attention of its own"
    attention = transformers_internals.attention_implementation(config)
    if attention not in ("sdpa", "eager"):
        return f"its attention is {attention}, not sdpa"
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type") == "longrope":
        return "its rotary tables change with the length"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it spans several devices"
    return None


def _start_copy_to_host(tokens: Tensor) -> Callable[[], list[int]]:
    """Start copying `tokens` to the host, and return a function that waits for them.

    That function waits for the copy alone, and not for work that was queued after it.
    """
    if not tokens.is_cuda:
        return tokens.tolist
    host_tokens = tokens.to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tokens.device))

    def wait() -> list[int]:
        copied.synchronize()
        return host_tokens.tolist()

    return wait


class StaticDecoder:
    """Decodes left-padded batches of one size over a static KV cache.

    If compiling or capturing fails, it warns and goes on without. An error in one of our own
    kernels is raised.

    Args:
        model: A causal language model, packed or not. It is not changed.
        batch: The number of prompts.
        length: The most tokens that a padded prompt and its continuation have together.
        compiled: Whether to compile the decoder layers for the decode steps.
        thresholds: Activation thresholds by layer name. They do not apply in the prefill.

    Raises:
        StaticCacheUnsupportedError: If the model cannot decode in this way.
    """

    _step_model: StepModel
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
        thresholds = thresholds or {}
        length = round_up(length, _CACHE_LENGTH_MULTIPLE)
        device = model.device
        self.compiled = False
        self._prefill_model = shallow_eval_copy(model)
        # A graph holds the addresses of these tensors, so they are only ever written in place.
        self._attention_mask = torch.ones(batch, length, dtype=torch.bool, device=device)
        self._padding_lengths = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self._example_inputs = {"tokens": torch.zeros(batch, dtype=torch.long, device=device)}

        try:
            self._set_up_cache(model, length)
            eager_model = make_step_model(model, self._cache, thresholds, compiled=False)
            self._warm_up(eager_model)
        except Exception as error:
            raise StaticCacheUnsupportedError(_fallback_reason(error, (_OPS, _KERNELS))) from error

        if compiled:
            with (
                # The compiler traces through the ops, so its own errors can pass through them.
                _warn_on_failure("run uncompiled", (_KERNELS,)),
                torch_internals.dynamo_options(recompile_limit=_MAX_COMPILED_GRAPHS),
            ):
                self._warm_up(make_step_model(model, self._cache, thresholds, compiled=True))
                self.compiled = True
        if not self.compiled:
            self._step_model = eager_model

        if device.type == "cuda":
            with _warn_on_failure("run without a CUDA graph"):
                # A host sync during the capture would break the stream, so look for one first.
                with forbid_host_sync():
                    self._warm_up(self._step_model)
                self._replay = capture_graph(self._run_step, self._example_inputs)

    def _set_up_cache(self, model: Any, length: int) -> None:
        """Create the KV cache, and run a prefill of one token, which allocates its tensors."""
        if reason := static_cache_unsupported_reason(model):
            raise StaticCacheUnsupportedError(reason)
        self._cache = KVCache(count_cache_layers(model), length, model.device)

        parameters = inspect.signature(model.forward).parameters
        # `transformers` renamed this argument after version 5.17.
        cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self._forward_options: dict[str, Any] = {"use_cache": True, cache_argument: self._cache}
        if "logits_to_keep" in parameters:
            self._forward_options["logits_to_keep"] = 1

        ids = self._example_inputs["tokens"][:, None]
        self._run_prefill(ids, self._attention_mask[:, :1].long())

    def _warm_up(self, step_model: StepModel) -> None:
        """Switch to `step_model`, and run one step with it."""
        self._step_model = step_model
        self._cache.end_prefill(1)
        self._run_step(self._example_inputs)

    @property
    def graphed(self) -> bool:
        """Whether the decode steps are replayed from a CUDA graph."""
        return self._replay is not None

    @torch.no_grad()
    def prefill(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Start again from new prompts, and return the next tokens' logits [batch, vocabulary].

        Args:
            ids: [batch, prompt length], padded on the left.
            mask: [batch, prompt length], 0 on the padding.
        """
        self._step_model.thresholds.reset_counts()
        return self._run_prefill(ids, mask)

    def _run_prefill(self, ids: Tensor, mask: Tensor) -> Tensor:
        prompt_length = ids.shape[1]
        # Later slots count as visible. The causal mask hides those that are not written yet.
        self._attention_mask.fill_(True)
        self._attention_mask[:, :prompt_length] = mask != 0
        self._padding_lengths.copy_((mask == 0).sum(1, keepdim=True))
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        self._cache.begin_prefill()
        output = self._prefill_model(
            input_ids=ids, attention_mask=mask, position_ids=positions, **self._forward_options
        )
        self._cache.end_prefill(prompt_length)
        return output.logits[:, -1]

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        """Append `tokens` [batch], and return the next tokens' logits [batch, vocabulary]."""
        run_step = self._replay or self._run_step
        return run_step({"tokens": tokens})

    def _run_step(self, inputs: Inputs) -> Tensor:
        """Run one decode step eagerly. This is the function that the CUDA graph captures."""
        output = self._step_model.module(
            input_ids=inputs["tokens"][:, None],
            attention_mask=self._attention_mask,
            position_ids=self._cache.position - self._padding_lengths,
            **self._forward_options,
        )
        self._cache.position.add_(1)
        return output.logits[:, -1]

    def run(
        self, ids: Tensor, mask: Tensor, new_tokens: int, sample: Sampler, on_tokens: TokenCallback
    ) -> None:
        """Generate `new_tokens` tokens after the prompts, or fewer if `on_tokens` says to stop."""
        logits = self.prefill(ids, mask)
        for steps_left in reversed(range(new_tokens)):
            tokens = sample(logits)
            wait_for_tokens = _start_copy_to_host(tokens)
            # A replay costs the host little, so it is queued before the tokens are read, and the
            # GPU never idles. An eager step would delay the tokens, and might be wasted.
            if steps_left and self.graphed:
                logits = self.step(tokens)
            if on_tokens(wait_for_tokens()):
                return
            if steps_left and not self.graphed:
                logits = self.step(tokens)

    def activation_sparsity(self) -> float | None:
        """Return the sparsity that the thresholds have reached since the last prefill."""
        return self._step_model.thresholds.sparsity()

    def __str__(self) -> str:
        features = ["static cache"]
        if self.compiled:
            features.append("compiled blocks")
        if self.graphed:
            features.append("CUDA graph")
        return ", ".join(features)


class StockDecoder:
    """Decodes with `model.generate`, behind the `run` interface of a `StaticDecoder`."""

    def __init__(self, model: Any, thresholds: dict[str, float]) -> None:
        self._model = model
        self._thresholds = thresholds
        self._step_thresholds: StepThresholds | None = None

    def run(
        self, ids: Tensor, mask: Tensor, new_tokens: int, sample: Sampler, on_tokens: TokenCallback
    ) -> None:
        """Generate `new_tokens` tokens after the prompts, or fewer if `on_tokens` says to stop."""
        model = shallow_eval_copy(self._model)
        # The model's own generation config may ask for penalties or beams.
        model.generation_config = GenerationConfig()

        def force_sampled_tokens(sequences: Tensor, logits: Tensor) -> Tensor:
            """Leave greedy search no choice but the tokens that `sample` draws."""
            if sequences.shape == ids.shape:  # The prefill is over, so the thresholds start.
                self._step_thresholds = StepThresholds(model, self._thresholds)
            return torch.full_like(logits, -torch.inf).scatter_(1, sample(logits)[:, None], 0.0)

        def should_stop(sequences: Tensor, scores: Tensor, **_: Any) -> Tensor:
            stop = on_tokens(sequences[:, -1].tolist())
            return sequences.new_full((len(sequences),), stop, dtype=torch.bool)

        with without_cudnn_attention():
            model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=new_tokens,
                logits_processor=LogitsProcessorList([force_sampled_tokens]),
                stopping_criteria=StoppingCriteriaList([should_stop]),
            )

    def activation_sparsity(self) -> float | None:
        """Return the sparsity that the thresholds reached in the last run."""
        return None if self._step_thresholds is None else self._step_thresholds.sparsity()

    def __str__(self) -> str:
        return "transformers' own loop"


def make_decoder(
    model: Any, batch: int, length: int, compiled: bool | None, thresholds: dict[str, float]
) -> StaticDecoder | StockDecoder:
    """Return a `StaticDecoder` if the model allows it, and otherwise warn and return a stock one.

    If `compiled` is None, the decoder layers are compiled on a GPU only.
    """
    if compiled is None:
        compiled = model.device.type == "cuda"
    try:
        return StaticDecoder(model, batch, length, compiled, thresholds)
    except StaticCacheUnsupportedError as error:
        message = f"Decoding without a static KV cache or a CUDA graph: {error}."
    warnings.warn(message, FallbackWarning, stacklevel=2)
    return StockDecoder(model, thresholds)

"""The public calls for decoding. They lie above the trainer because a model's name may be a run's."""

import logging
import numbers
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from sparsetrain.common.devices import choose_device, choose_dtype
from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.inference.generate import Generation, Stream, continue_prompts
from sparsetrain.inference.packing.prepare import NO_GAIN, arrange
from sparsetrain.inference.request import Sampling, make_request
from sparsetrain.models.thresholding import hookable
from sparsetrain.models.thresholds import read_thresholds
from sparsetrain.nn.report import PatchReport
from sparsetrain.ops.packed import kernel_unsupported_reason
from sparsetrain.runs.opening import open_architecture, open_model, open_tokenizer

Device = torch.device | str
Dtype = torch.dtype | str

log = logging.getLogger(__name__)


def _placement(device: Device, dtype: Dtype) -> tuple[torch.device, torch.dtype]:
    place = choose_device(str(device))
    return place, choose_dtype(str(dtype).removeprefix("torch."), place)


def _open(source: str | Path, dtype: torch.dtype) -> PreTrainedModel:
    """On the CPU, from where `arrange` takes one layer at a time."""
    model = open_model(source, "cpu", dtype)
    model.name_or_path = (
        str(Path(source).absolute()) if Path(source).exists() else str(source)
    )  # for its tokenizer
    return model


def _checked_batch(batch: int | None) -> int | None:
    if batch is not None and (not isinstance(batch, numbers.Integral) or batch < 1):
        raise UserError(f"batch is the number of prompts to expect, from 1 on, not {batch!r}.")
    return batch


def pack(
    model: PreTrainedModel, *, device: Device | None = None, batch: int | None = None
) -> PatchReport:
    """Pack a model's pruned layers and make its ReLU blocks sparse, in place and for inference only.

    With `device`, each layer is packed there, and the rest follows. Nothing changes if the model is refused.
    Each layer gets the format that is fastest for `batch` prompts: by default 1 with thresholds, and else 16.
    """
    if not isinstance(model, PreTrainedModel):
        raise UserError(
            f"pack takes a transformers model, not a {type(model).__name__}. load_packed takes a name."
        )
    place = None if device is None else choose_device(str(device))
    return arrange(model, place, batch=_checked_batch(batch), insist=True).logged()


def load_packed(
    source: str | Path, *, device: Device = "auto", dtype: Dtype = "auto", batch: int | None = None
) -> PreTrainedModel:
    """Return the model of a folder, a Hub name or a run, packed. Its dense weights are never on `device` together."""
    if not isinstance(source, str | Path):
        raise UserError(
            f"load_packed takes a name, not a {type(source).__name__}. pack takes a model in memory."
        )
    (place, precision), batch = _placement(device, dtype), _checked_batch(batch)
    model = _open(source, precision)
    log.info("%s", arrange(model, place, batch=batch, insist=True))
    return model


def _load_for_decoding(
    source: str | Path,
    device: torch.device,
    dtype: torch.dtype,
    packed: bool | None,
    batch: int,
    thresholds: bool,
) -> Any:
    """By default a layer is packed only where that is faster."""
    model, because = (
        _open(source, dtype),
        None if packed else kernel_unsupported_reason(device, dtype),
    )
    if packed is False:
        arrange(model, device, dense_because="packing is turned off", relu=False)
        return model
    options = {"only_gains": not packed, "thresholds": thresholds, "insist": bool(packed)}
    report = arrange(model, device, dense_because=because, batch=batch, **options)
    if count := list(report.skipped.values()).count(because or NO_GAIN):
        why = because or "they are too small to gain from packing, or the batch too large"
        message = f"{count} pruned layers of {source} run dense, which is faster here: {why}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    elif not report.swapped and thresholds and hookable(model, read_thresholds(model.config)):
        why = because or "only a single prompt can"
        warnings.warn(
            f"The thresholds of {source} apply, but skip no weights: {why}.",
            FallbackWarning,
            stacklevel=2,
        )
    elif not report.swapped and getattr(model.config, "quantization_config", None):
        log.warning(
            "%s is quantized, and the sparse kernels take no such layers, so it runs dense.", source
        )
    elif not report.swapped:
        log.warning(
            "%s has no pruned layer to pack and no ReLU block to skip in, so it runs dense.", source
        )
    return model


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
    stream: Stream | None = None,
    tokenizer: PreTrainedTokenizerFast | None = None,
    compile: bool | None = None,
    thresholds: bool = True,
) -> Generation:
    """Continue each prompt, greedily unless `temperature`, `top_k` or `top_p` is set.

    A model in memory runs as it is. A name is loaded as by `load_packed` where that gains, and else dense.
    `stream(index, text)` is called with each new piece of a prompt's continuation.
    The model's activation thresholds apply to the new tokens, unless `thresholds` is false.
    """
    sampling = Sampling(temperature, top_k, top_p, seed)
    options = {
        "ignore_end": ignore_end,
        "compiled": compile,
        "stream": stream,
        "thresholds": thresholds,
    }
    return generate_with(model, prompts, max_new_tokens, sampling, tokenizer, **options)  # type: ignore[arg-type]


def generate_with(
    model: PreTrainedModel | str | Path,
    prompts: str | Sequence[str],
    max_new_tokens: int | None,
    sampling: Sampling,
    tokenizer: PreTrainedTokenizerFast | None = None,
    *,
    device: Device = "auto",
    dtype: Dtype = "auto",
    packed: bool | None = None,
    **options: Any,
) -> Generation:
    """`device`, `dtype` and `packed` say how to load a model that is given by name."""
    named, where = isinstance(model, str | Path), _placement(device, dtype)
    if not named and not (isinstance(model, PreTrainedModel) and model.can_generate()):
        raise UserError(
            f"generate takes a causal language model or its name, not a {type(model).__name__}."
        )
    if not (options["stream"] is None or callable(options["stream"])):
        raise UserError("stream must be a function of a prompt's index and a piece of text.")
    source = (model.name_or_path or "") if isinstance(model, PreTrainedModel) else model
    config = model.config if isinstance(model, PreTrainedModel) else open_architecture(model)
    if config.is_encoder_decoder and not named:
        raise UserError(f"{type(model).__name__} is no causal language model.")
    if tokenizer is None and not source:
        raise UserError("This model was not loaded from a folder, so pass its tokenizer.")
    tokenizer = open_tokenizer(source) if tokenizer is None else tokenizer
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise UserError(
            f"The tokenizer must be a fast one of transformers, not a {type(tokenizer).__name__}."
        )
    request = make_request(prompts, max_new_tokens, tokenizer, config)
    if sampling.greedy and sampling.seed is not None:
        log.warning(
            "The seed changes nothing, since decoding is greedy. Give a temperature above 0 to sample."
        )
    if options["thresholds"]:
        read_thresholds(config)  # a damaged record is refused before the weights load
    loaded = (
        _load_for_decoding(source, *where, packed, len(request.prompts), options["thresholds"])
        if named
        else model
    )
    return continue_prompts(loaded, tokenizer, request, sampling, **options)

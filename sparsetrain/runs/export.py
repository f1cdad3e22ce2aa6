"""Write a run's checkpoint, or any other model, as a stock Hugging Face folder or a GGUF file."""

import copy
import functools
import logging
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import save_torch_state_dict
from transformers import PreTrainedConfig, PreTrainedModel

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import require_writable, user_path
from sparsetrain.models.activation import (
    ACTIVATION_NAMES,
    activation_keys,
    canonical_activation,
    config_activation,
)
from sparsetrain.models.as_silu import GATED_FAMILIES, read_scales, restore_relu_weights, to_silu
from sparsetrain.models.classes import saved_class
from sparsetrain.models.files import find_weight_files
from sparsetrain.models.quantized import dequantize, drop_quantization, packed_scheme
from sparsetrain.models.save import check_destination, save_model
from sparsetrain.models.side_files import find_side_files
from sparsetrain.models.streamed import StreamedModel, find_aliases
from sparsetrain.runs.opening import find_checkpoint, open_architecture, open_model, open_tokenizer

log = logging.getLogger(__name__)

_RELU_NAMES = {"relu": "ReLU", "relu2": "squared ReLU"}  # by `hidden_act`
# The KL divergence in nats a token that rescaling may cause. It is about 0.5% of perplexity.
_MAX_DIVERGENCE = 0.005
_SAMPLE_TEXT = """The river rose in the night, and by six o'clock the lower road was under water.
Nobody in the village had seen it so high since 1987, when the old bridge was swept away.

def mean(values):
    if not values:
        raise ValueError("The list is empty.")
    return sum(values) / len(values)
"""


def export_model(
    source: str, out: Path, dtype: torch.dtype | None, *, as_silu: bool = False, gguf: bool = False
) -> str:
    """Write a model and its tokenizer to a new folder or file, and return a message for the user.

    Args:
        source: A run, a checkpoint, a Hugging Face folder or a Hub name.
        out: The folder, which must be new or empty. With `gguf` it may be a new `.gguf` file.
        dtype: The dtype of the weights, or None to keep the stored one.
        as_silu: Whether to turn a ReLU model into a SiLU model that computes the same function.
        gguf: Whether to write that model as a GGUF file.
    """
    if gguf:
        from sparsetrain.runs import gguf_file  # It needs an optional package.

        out = _choose_gguf_path(out)
    else:
        check_destination(out)
        if out.suffix.lower() == ".gguf":
            log.warning("Warning: %s will be a Hugging Face folder. A GGUF file needs --gguf.", out)
    checkpoint = find_checkpoint(source)
    tokenizer = open_tokenizer(source)
    needs_rescaling = (as_silu or gguf) and _needs_rescaling(open_architecture(source), source)
    if gguf:
        gguf_file.check_convertible(open_architecture(source), tokenizer, source)

    # Open the checkpoint by its own path, since a run that is still training may save a later one.
    model = open_model(checkpoint.path if checkpoint else source, dtype=dtype)
    if getattr(model.config, "quantization_config", None):
        model = dequantize(model, source)
        restore_relu_weights(model)
    drop_quantization(model.config)
    note: str | None
    if needs_rescaling:
        model, note = _rescale_and_check(model, tokenizer, source)
    else:
        note = llama_cpp_warning(model.config)
    if gguf:
        gguf_file.write_gguf(model, tokenizer, user_path(out))
    elif checkpoint:
        save_model(model, tokenizer, out)
    else:
        stored = _open_if_larger(source, model)
        save_whole = functools.partial(_save_whole, model, stored, dtype) if stored else None
        side_files = find_side_files(source)
        save_model(model, tokenizer, out, side_files=side_files, save_pretrained=save_whole)

    what = f"step {checkpoint.step:,} of {checkpoint.folder.path}" if checkpoint else source
    message = f"Wrote {what} to {out}: {_describe_model(model)}."
    return f"{message}\n{note}" if note else message


def _open_if_larger(source: str, model: PreTrainedModel) -> StreamedModel | None:
    """Return the stored model if it has tensors that the loaded `model` lacks, or else None."""
    config = open_architecture(source)
    if getattr(config, "quantization_config", None) and packed_scheme(config) is None:
        if config.model_type != model.config.model_type:
            raise UserError(f"Only the text model of {source} can be unpacked. Use it as it is.")
        return None
    if not find_weight_files(source) and saved_class(config) in (None, type(model)):
        return None
    cpu = torch.device("cpu")
    stored = StreamedModel(source, cpu, model.dtype, allow_quantized=True, check=False)
    return stored if stored.unused_keys else None


def _save_whole(model: Any, stored: StreamedModel, dtype: torch.dtype | None, folder: Path) -> None:
    """Save `model` together with the tensors of `stored` that it lacks, such as a vision tower."""
    state = model.state_dict(keep_vars=True)
    names = {aliases[0] for aliases in find_aliases(state).values()}
    tensors = stored.to_checkpoint({name: state[name].detach() for name in state if name in names})
    for key, tensor in stored.unused_tensors(unpack=True).items():
        tensors[key] = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
    folder.mkdir(exist_ok=True)
    # Split experts are views of one tensor, which safetensors refuses.
    save_torch_state_dict({key: tensor.clone() for key, tensor in tensors.items()}, folder)

    is_text_model = type(model.config) is type(stored.module.config) is not type(stored.config)
    config = copy.deepcopy(stored.config if is_text_model else model.config)
    drop_quantization(config)
    config.architectures = [(saved_class(config) or type(model)).__name__]
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None and (dtype or part is config):
            part.dtype = model.dtype
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


def _choose_gguf_path(out: Path) -> Path:
    """Return `out` if it names a GGUF file, or else a file in the folder `out`. It must be new."""
    path = out if out.suffix.lower() == ".gguf" else out / "model.gguf"
    if user_path(path).exists():
        raise UserError(f"{path} already exists. Name a new file.")
    require_writable(user_path(path).parent, out)
    return path


def _needs_rescaling(config: PreTrainedConfig, source: str) -> bool:
    """Return whether other programs need `to_silu` for this model, or raise if that cannot help."""
    family = config.model_type
    activation = config_activation(config)
    if family in GATED_FAMILIES and activation in ("silu", "swish"):
        return False
    if family == "arcee" and activation == "relu2":
        return False
    if family in (*GATED_FAMILIES, "arcee") and activation == "relu":
        return True
    raise UserError(
        f"{source} is a {family} model with the activation {activation}. --as-silu and --gguf take "
        f"relu or silu in {', '.join(GATED_FAMILIES)}, and relu or relu2 in arcee, which has no "
        "gate. Export it without them, and run it with transformers or sparsetrain."
    )


@torch.no_grad()
def _rescale_and_check(model: Any, tokenizer: Any, source: str) -> tuple[Any, str]:
    """Return the SiLU model and a note for the user, or raise if its predictions differ."""
    ids = tokenizer(_SAMPLE_TEXT, return_tensors="pt", verbose=False)["input_ids"]
    ids = ids[:, : model.config.max_position_embeddings]

    def predict(model: Any) -> torch.Tensor:
        return model(input_ids=ids, use_cache=False).logits[0].double().log_softmax(-1)

    expected = predict(model)
    model = to_silu(model)
    divergence = float(F.kl_div(predict(model), expected, reduction="batchmean", log_target=True))
    factors = sorted({scale.gate for scale in read_scales(model.config)})
    result = (
        f"with gates scaled by {' to '.join(map(str, dict.fromkeys([factors[0], factors[-1]])))}, "
        f"its predictions on a sample text differ by {abs(divergence):.1e} nats a token"
    )
    if not divergence <= _MAX_DIVERGENCE:
        raise UserError(
            f"No SiLU model computes {source} closely enough: {result}, and the limit is "
            f"{_MAX_DIVERGENCE}. If its weights are in 16 bits, try --dtype fp32."
        )
    return model, f"It computes the ReLU model's function: {result}."


def _describe_model(model: PreTrainedModel) -> str:
    details = [type(model).__name__]
    if activation := config_activation(model.config):
        details.append(activation)
    details.append(str(model.dtype).removeprefix("torch."))
    return ", ".join(details)


def llama_cpp_warning(config: PreTrainedConfig) -> str | None:
    """Return a warning if this is a ReLU model that llama.cpp would run with another activation."""
    ours = _RELU_NAMES.get(str(config_activation(config)))
    # llama.cpp never reads the key. Its graph for each `model_type` has that family's default.
    defaults = [getattr(type(config), key, None) for key in activation_keys(config)]
    theirs = ACTIVATION_NAMES.get(str(canonical_activation(defaults[0]))) if defaults else None
    if ours is None or theirs is None or ours == theirs:
        return None
    remedy = "transformers runs it correctly."
    if ours == "ReLU" and config.model_type in (*GATED_FAMILIES, "arcee"):
        remedy = "For llama.cpp, Ollama or vLLM, export with --gguf or --as-silu."
    return (
        f"Warning: llama.cpp ignores hidden_act and would silently run this {ours} model as "
        f"{theirs}, which ruins its output. {remedy}"
    )

"""Load a folder or a Hub name as a stock `transformers` model. Code that comes with a model is never run."""

import contextlib
import io
import logging
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils import cached_file

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path, write_json
from sparsetrain.compat import transformers_internals
from sparsetrain.models.activation import refuse_changing
from sparsetrain.models.failures import explaining, reading_weights
from sparsetrain.models.folder_files import locate, model_file, read_object, weight_files
from sparsetrain.models.tokenizer import read_tokenizer
from sparsetrain.models.twell_checkpoint import is_twell, stock_config, stock_tensors

_NAMES_CODE = re.compile(
    r"auto_map|_?(attn|experts)_implementation(_internal)?"
)  # the latter may be Hub kernels

log = logging.getLogger(__name__)


def _read_config(name: str) -> dict[str, Any]:
    remote = f"No model found: {name} is no local folder, and the Hub gave no such model"
    with explaining(f"Cannot read {name}/config.json" if Path(name).is_dir() else remote):
        path = cached_file(name, "config.json") or ""
    if not isinstance((values := read_object(path)).get("model_type"), str):
        raise UserError(f"The config.json of {name} names no model_type.")
    return {key: value for key, value in values.items() if not _NAMES_CODE.fullmatch(key)}


def _architecture(name: str, values: dict[str, Any]) -> PreTrainedConfig:
    refuse_changing(values, name)
    family = values["model_type"]
    if not is_twell(values) and family not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{name} is of type {family!r}, which transformers lacks. We never run a model's own code."
        )
    with explaining(f"The config.json of {name} makes no model"):
        config = stock_config(values) if is_twell(values) else AutoConfig.for_model(**values)
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{name} is of type {family!r}, which is no causal language model.")
    return config


def load_architecture(source: str | Path) -> PreTrainedConfig:
    """Return the config of the model that `load_model` would give, without reading its weights."""
    name = locate(source)
    return _architecture(name, _read_config(name))


def load_any_architecture(source: str | Path) -> PreTrainedConfig:
    """The same for a model of any kind, such as an encoder. `source` may be a config.json itself."""
    path = user_path(source)
    name = locate(path.parent if path.name == "config.json" else source)
    values = _read_config(name)
    with explaining(f"The config.json of {name} makes no model that transformers has"):
        return stock_config(values) if is_twell(values) else AutoConfig.for_model(**values)


def generation_config(source: str | Path) -> transformers.GenerationConfig:
    """`transformers` would silently pass over a file that it cannot parse, and with it the model's end tokens."""
    path = model_file(source, "generation_config.json")
    values = (
        read_object(path)
        if path
        else _read_config(locate(source)) | {transformers_internals.FROM_MODEL_CONFIG: True}
    )
    # Not `from_dict`: only a config that came from a file can be saved again if its settings contradict each other.
    with (
        explaining(f"Cannot use the generation settings of {source}"),
        tempfile.TemporaryDirectory() as plain,
    ):
        write_json(Path(plain, "generation_config.json"), values)
        return transformers.GenerationConfig.from_pretrained(plain)


def is_twell_checkpoint(source: str | Path) -> bool:
    return is_twell(_read_config(locate(source)))


def _read_tensors(name: str) -> dict[str, torch.Tensor]:
    if not (paths := weight_files(name)):
        raise FileNotFoundError("model.safetensors is missing")
    return {key: tensor for path in paths for key, tensor in load_file(path).items()}


def warn_of_unused(name: str, keys: Iterable[str]) -> None:
    """Old checkpoints also carry attention masks and rotary tables, which nobody misses."""
    if unused := sorted(key for key in keys if key.endswith(("weight", "proj.bias", "GATE"))):
        log.warning(
            "%s has %d tensor(s) that its config has no use for, such as %s.",
            name,
            len(unused),
            unused[0],
        )


def _load_packed(name: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """compressed-tensors unpacks at the first forward pass, and draws bars that cannot be turned off."""
    kind: Any = transformers.AutoModelForCausalLM
    with contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
        model, found = kind.from_pretrained(name, **options)
        model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False)
    return model, found


def _check_tensors(name: str, found: dict[str, Any]) -> None:
    """`transformers` fills what it could not load with random numbers."""
    if mismatched := sorted(found["mismatched_keys"]):
        key, stored, wanted = mismatched[0]
        raise UserError(
            f"{name} does not fit its config: {key} has shape {tuple(stored)}, not {tuple(wanted)}."
        )
    if missing := sorted(found["missing_keys"]):
        raise UserError(
            f"{name} lacks {len(missing)} tensor(s) that its config calls for, such as {missing[0]}."
        )
    zero_points = {key for key in found["unexpected_keys"] if key.endswith("weight_zero_point")}
    for path in weight_files(name) if zero_points else ():
        if any(key in zero_points and tensor.any() for key, tensor in load_file(path).items()):
            raise UserError(
                f"{name} does not fit its config: its weights have zero points, but it says symmetric."
            )
    warn_of_unused(name, found["unexpected_keys"])


def load_model(
    source: str | Path, *, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Return the causal language model in a folder or on the Hub, in eval mode. `dtype` defaults to the stored one."""
    name = locate(source)
    values = _read_config(name)
    config = _architecture(name, values)
    generation = generation_config(name)
    options = {
        "config": config,
        "generation_config": generation,
        "dtype": dtype or "auto",
        "weights_only": True,
        "trust_remote_code": False,
        "use_kernels": False,
        "ignore_mismatched_sizes": True,  # refused below, by name
        "output_loading_info": True,
    }
    kind: Any = transformers.AutoModelForCausalLM
    with reading_weights(name):
        if is_twell(values):
            tensors = stock_tensors(_read_tensors(name), values, config)
            kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            model, found = kind.from_pretrained(None, state_dict=tensors, **options)
        elif (values.get("quantization_config") or {}).get("quant_method") == "compressed-tensors":
            model, found = _load_packed(name, options)
        else:
            model, found = kind.from_pretrained(name, **options)
    _check_tensors(name, found)
    model.generation_config = generation  # `from_pretrained` makes its copy with `from_dict`
    if is_twell(values) and values.get("hidden_act") != "relu":
        log.warning(
            "%s is in the TwELL authors' format: it computes ReLU, whatever its config says.", name
        )
    return model.to(device)


def load_model_tokenizer(source: str | Path) -> PreTrainedTokenizerFast:
    """Return the tokenizer that lies beside a model."""
    name = locate(source)
    values = _read_config(name)
    config = _architecture(name, values)
    config.name_or_path = name
    return read_tokenizer(
        name, f"Cannot load the tokenizer of {name}", config, generic=is_twell(values)
    )

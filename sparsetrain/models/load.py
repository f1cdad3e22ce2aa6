"""Load a model's config, weights and tokenizer from a folder or the Hugging Face Hub.

The results are stock `transformers` objects. Code that comes with a model is never run.
"""

import contextlib
import io
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.utils import cached_file

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path, write_json
from sparsetrain.compat import transformers_internals
from sparsetrain.models.activation import check_activation_not_blended
from sparsetrain.models.as_silu import name_relu_if_marked, restore_relu_weights
from sparsetrain.models.classes import auto_class_for, saved_class
from sparsetrain.models.files import (
    as_user_error,
    diagnose_files,
    diagnose_weight_errors,
    find_model_file,
    find_weight_files,
    read_json_object,
    resolve_source,
)
from sparsetrain.models.quantized import (
    UnpackedTensors,
    drop_quantization,
    mismatched_packed_weights,
    packed_scheme,
    packed_schemes,
    transformers_loads_zero_points,
)
from sparsetrain.models.twell_checkpoint import is_twell_config, to_stock_config, to_stock_tensors

ModelSource = str | Path | PreTrainedModel
"""A model's folder, its Hub name, or the loaded model itself."""

GENERIC_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")
"""The tokenizer classes that follow tokenizer.json exactly."""

_TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")

# The config keys that can make `transformers` run a model's own code. An attention or experts
# implementation may name a kernel on the Hub.
_CODE_KEYS = re.compile(r"auto_map|_?(attn|experts)_implementation(_internal)?")

log = logging.getLogger(__name__)


def load_model(
    source: str | Path, *, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Load a causal language model as a stock `transformers` model, in eval mode.

    Code that comes with the model is never run. Checkpoints in the TwELL authors' format are
    converted to the stock model that computes the same function. What `export --as-silu` wrote
    becomes a ReLU model again.

    Args:
        source: A model's folder, or its name on the Hugging Face Hub.
        device: The device to put the model on.
        dtype: The dtype of the weights. The default is the dtype in which they are stored.

    Raises:
        UserError: If there is no such model, if a file is damaged, or if a tensor is missing or
            has the wrong shape.
    """
    model = load_as_stored(source, dtype)
    expand_compressed_layers(model)
    return model.to(device)


def load_as_stored(source: str | Path, dtype: torch.dtype | None) -> Any:
    """Do what `load_model` does on a CPU, but leave the layers of compressed-tensors compressed."""
    name = resolve_source(source)
    config_dict = _read_config_dict(name)
    config = _causal_lm_config(name, config_dict)
    generation = load_generation_config(name)
    with diagnose_weight_errors(name):
        model, loading_info = _from_pretrained(name, config_dict, config, generation, dtype)
    if model.config.model_type != config.model_type:
        # This is the text model of a multimodal one, whose other parts are meant to stay unused.
        # Its config is only a part of the file, and lacks our records, such as the thresholds.
        records = {
            key: value for key, value in config_dict.items() if key.startswith("sparsetrain_")
        }
        model.config.update(records)
        loading_info["unexpected_keys"] = [
            key for key in loading_info["unexpected_keys"] if key.endswith("weight_zero_point")
        ]
    if packed_schemes(config) and not loading_info["mismatched_keys"]:
        loading_info["mismatched_keys"] = mismatched_packed_weights(model)
    _check_loaded_tensors(name, loading_info)
    # `from_pretrained` keeps a copy made by `from_dict`, which `load_generation_config` avoids.
    model.generation_config = generation
    restore_relu_weights(model)
    if is_twell_config(config_dict) and config_dict.get("hidden_act") != "relu":
        log.warning(
            "%s is in the TwELL authors' format: it computes ReLU, whatever its config says.", name
        )
    return model


def expand_compressed_layers(model: Any) -> None:
    """Have compressed-tensors unpack its weights, which it does in the first forward pass."""
    if _is_compressed(model.config.to_dict()):
        with diagnose_weight_errors(model.name_or_path), _hide_progress_bars(), torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False)


def must_expand_zero_points(config: PreTrainedConfig) -> bool:
    """Return whether even `load_as_stored` expands the model, as `transformers` cannot load it."""
    scheme = packed_scheme(config) or {}
    return not (scheme.get("symmetric", True) or transformers_loads_zero_points())


def _is_compressed(config_dict: dict[str, Any]) -> bool:
    quantization = config_dict.get("quantization_config") or {}
    return quantization.get("quant_method") == "compressed-tensors"


def _hide_progress_bars() -> contextlib.AbstractContextManager[Any]:
    """Hide the progress bars of compressed-tensors, which cannot be turned off."""
    return contextlib.redirect_stderr(io.StringIO())


def _from_pretrained(
    name: str,
    config_dict: dict[str, Any],
    config: PreTrainedConfig,
    generation: GenerationConfig,
    dtype: torch.dtype | None,
) -> tuple[Any, dict[str, Any]]:
    """Call `from_pretrained` as the checkpoint's format needs. Return the model and its report."""
    # The calls below share these options.
    options = {
        "config": config,
        "generation_config": generation,
        "dtype": dtype or "auto",
        "weights_only": True,
        "trust_remote_code": False,
        "use_kernels": False,
        "ignore_mismatched_sizes": True,  # `_check_loaded_tensors` refuses them, by name.
        "output_loading_info": True,
    }
    if is_twell_config(config_dict):
        tensors = to_stock_tensors(_read_all_tensors(name), config_dict, config)
        stock_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        return stock_class.from_pretrained(None, state_dict=tensors, **options)

    auto_class = auto_class_for(config)
    scheme = packed_scheme(config)
    if scheme and must_expand_zero_points(config):
        tensors = dict(UnpackedTensors(_read_all_tensors(name), scheme["num_bits"]))
        drop_quantization(config)
        with torch.device("meta"):
            skeleton = auto_class.from_config(config, trust_remote_code=False)
        options["config"] = skeleton.config
        return type(skeleton).from_pretrained(None, state_dict=tensors, **options)

    with _hide_progress_bars() if _is_compressed(config_dict) else contextlib.nullcontext():
        return auto_class.from_pretrained(name, **options)


def _read_all_tensors(name: str) -> dict[str, Tensor]:
    paths = find_weight_files(name)
    if not paths:
        raise FileNotFoundError("model.safetensors is missing")
    return {key: tensor for path in paths for key, tensor in load_file(path).items()}


def _check_loaded_tensors(name: str, loading_info: dict[str, Any]) -> None:
    """Raise `UserError` if the checkpoint does not fit its config.

    `transformers` itself fills any tensor that it could not load with random numbers.
    """
    if loading_info["mismatched_keys"]:
        key, stored_shape, expected_shape = min(loading_info["mismatched_keys"])
        raise shape_mismatch_error(name, key, stored_shape, expected_shape)
    check_no_missing_tensors(name, loading_info["missing_keys"])

    # Under a config for symmetric quantization, stored zero points would silently be ignored.
    unused_keys = loading_info["unexpected_keys"]
    zero_point_keys = {key for key in unused_keys if key.endswith("weight_zero_point")}
    if zero_point_keys:
        for path in find_weight_files(name):
            if any(key in zero_point_keys and t.any() for key, t in load_file(path).items()):
                raise UserError(
                    f"{name} does not fit its config: its weights have zero points, "
                    "but the config says symmetric."
                )
    warn_of_unused_tensors(name, unused_keys)


def shape_mismatch_error(
    model_name: str, key: str, stored_shape: Iterable[int], expected_shape: Iterable[int]
) -> UserError:
    """Return the error for a stored tensor whose shape differs from the one in the config."""
    return UserError(
        f"{model_name} does not fit its config: "
        f"{key} has shape {tuple(stored_shape)}, not {tuple(expected_shape)}."
    )


def check_no_missing_tensors(model_name: str, missing_keys: Iterable[str]) -> None:
    """Raise `UserError` if there are tensors that the config needs and the checkpoint lacks."""
    missing = sorted(missing_keys)
    if missing:
        raise UserError(
            f"{model_name} lacks {len(missing)} tensor(s) that its config calls for, "
            f"such as {missing[0]}."
        )


def warn_of_unused_tensors(model_name: str, unused_keys: Iterable[str]) -> None:
    """Warn of stored weights that the model does not use.

    Other tensors are ignored, since old checkpoints also hold attention masks and rotary tables.
    """
    weights = sorted(key for key in unused_keys if key.endswith(("weight", "proj.bias", "GATE")))
    if weights:
        log.warning(
            "%s has %d tensor(s) that its config has no use for, such as %s.",
            model_name,
            len(weights),
            weights[0],
        )


# Configs


def load_architecture(source: str | Path) -> PreTrainedConfig:
    """Return the config of the model that `load_model` would give, without reading its weights."""
    name = resolve_source(source)
    return _causal_lm_config(name, _read_config_dict(name))


def load_any_architecture(source: str | Path) -> PreTrainedConfig:
    """Return the config of a model that need not be a causal language model, such as an encoder.

    `source` may also be the path of a config.json.
    """
    path = user_path(source)
    name = resolve_source(path.parent if path.name == "config.json" else source)
    config_dict = _read_config_dict(name)
    with as_user_error(f"The config.json of {name} makes no model that transformers has"):
        return _parse_config(config_dict)


def _read_config_dict(name: str) -> dict[str, Any]:
    """Return the contents of a model's config.json, without the keys that name code."""
    if Path(name).is_dir():
        failure = f"Cannot read {name}/config.json"
    else:
        failure = f"No model found: {name} is no local folder, and the Hub gave no such model"
    with as_user_error(failure):
        path = cached_file(name, "config.json") or ""
    config_dict = read_json_object(path)
    if not isinstance(config_dict.get("model_type"), str):
        raise UserError(f"The config.json of {name} names no model_type.")
    return {key: value for key, value in config_dict.items() if not _CODE_KEYS.fullmatch(key)}


def _parse_config(config_dict: dict[str, Any]) -> PreTrainedConfig:
    if is_twell_config(config_dict):
        return to_stock_config(config_dict)
    return AutoConfig.for_model(**config_dict)


def _causal_lm_config(name: str, config_dict: dict[str, Any]) -> PreTrainedConfig:
    """Parse a config, and raise `UserError` unless it describes a stock causal language model."""
    check_activation_not_blended(config_dict, name)
    family = config_dict["model_type"]
    if not is_twell_config(config_dict) and family not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{name} is of type {family!r}, which transformers lacks. "
            "We never run a model's own code."
        )
    with as_user_error(f"The config.json of {name} makes no model"):
        config = _parse_config(config_dict)

    if auto_class_for(config) is None:
        raise UserError(f"{name} is of type {family!r}, which is not a causal language model.")
    name_relu_if_marked(config)
    return config


def load_generation_config(source: str | Path) -> GenerationConfig:
    """Return a model's generation config, or one derived from config.json if it has none.

    A damaged file is an error. `transformers` would silently skip it, and so lose the model's EOS
    tokens.
    """
    path = find_model_file(source, "generation_config.json")
    if path:
        settings = read_json_object(path)
    else:
        settings = _read_config_dict(resolve_source(source))
        settings[transformers_internals.FROM_MODEL_CONFIG] = True
    # This goes through a file and not `from_dict`, because a config whose settings contradict each
    # other can be saved again only if it was loaded from a file.
    with (
        as_user_error(f"Cannot use the generation settings of {source}"),
        tempfile.TemporaryDirectory() as folder,
    ):
        write_json(Path(folder, "generation_config.json"), settings)
        return GenerationConfig.from_pretrained(folder)


def generation_config_json(source: ModelSource) -> bytes | None:
    """Return a model's generation_config.json in plain UTF-8, or None if it has none."""
    if isinstance(source, PreTrainedModel):
        return source.generation_config.to_json_string().encode() if source.can_generate() else None
    path = find_model_file(source, "generation_config.json")
    if not path:
        return None
    return (json.dumps(read_json_object(path), indent=2) + "\n").encode()


# Tokenizers


def load_model_tokenizer(source: str | Path) -> PreTrainedTokenizerFast:
    """Return the tokenizer that is stored with a model."""
    name = resolve_source(source)
    config_dict = _read_config_dict(name)
    config = _causal_lm_config(name, config_dict)
    config.name_or_path = name
    failure = f"Cannot load the tokenizer of {name}"
    return read_tokenizer(name, failure, config, generic=is_twell_config(config_dict))


def read_tokenizer(
    name: str | Path, failure: str, config: PreTrainedConfig | None = None, generic: bool = False
) -> PreTrainedTokenizerFast:
    """Return the fast tokenizer in a folder or on the Hub.

    Args:
        name: The folder or the Hub name.
        failure: The start of the message if `transformers` fails to load the tokenizer.
        config: The config of the model that the tokenizer belongs to, if it is known.
        generic: Whether to follow tokenizer.json and ignore the class that the files name.
    """
    with diagnose_files(name, _TOKENIZER_FILES), as_user_error(failure):
        # For some model types, AutoTokenizer overrules the class that the files name. That is right
        # only for the family's own vocabulary, so a generic tokenizer bypasses AutoTokenizer.
        if generic or _names_generic_tokenizer(name):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
        else:
            tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise UserError(f"The tokenizer of {name} has no fast version (tokenizer.json).")
    # Without any files, a family's class builds a tokenizer with little but special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{name} has no tokenizer. Save the model's tokenizer into that folder.")
    return tokenizer


def _names_generic_tokenizer(name: str | Path) -> bool:
    tokenizer_class = transformers_internals.tokenizer_config(name).get("tokenizer_class")
    return tokenizer_class in GENERIC_TOKENIZERS


# Single tensors


class StoredTensors(Mapping[str, Tensor]):
    """The tensors of a checkpoint, by their stored keys. Each is read only when it is asked for.

    Args:
        name: The model's name, for messages.
        locations: For each key, the tensor itself or the path of the safetensors file with it.
    """

    def __init__(self, name: str, locations: Mapping[str, Tensor | str]) -> None:
        self.name = name
        self._locations = locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def __contains__(self, key: object) -> bool:
        return key in self._locations

    def __getitem__(self, key: str) -> Tensor:
        """Return a tensor without copying it.

        A tensor in a file is a view of the memory-mapped file, whose pages count as used memory
        only while the view lives.
        """
        location = self._locations[key]
        if isinstance(location, Tensor):
            return location.detach()
        with as_user_error(f"Cannot read {key} of {self.name}"), safe_open(location, "pt") as file:
            return file.get_tensor(key)


def open_stored_tensors(source: ModelSource) -> StoredTensors:
    """Open a model's tensors to be read one at a time.

    A model that is not stored in stock safetensors files is loaded whole, with a warning.
    """
    if isinstance(source, PreTrainedModel):
        return StoredTensors(source.name_or_path or type(source).__name__, source.state_dict())

    if not is_twell_config(_read_config_dict(resolve_source(source))):
        path_by_key: dict[str, str] = {}
        with diagnose_weight_errors(source):
            for path in find_weight_files(source):
                with safe_open(path, "pt") as file:
                    path_by_key |= dict.fromkeys(file.keys(), path)
        if path_by_key:
            return StoredTensors(str(source), path_by_key)

    model = load_model(source)
    config = load_architecture(source)
    whole_class = saved_class(config)
    if whole_class not in (None, type(model)) and not getattr(config, "quantization_config", None):
        del model  # It lacks the other parts of the checkpoint, such as a vision tower.
        with diagnose_weight_errors(source):
            model = whole_class.from_pretrained(
                resolve_source(source), config=config, dtype="auto", weights_only=True
            )
    log.warning("%s is not in stock safetensors files, so all of it is held in memory.", source)
    return StoredTensors(str(source), model.state_dict())

"""Write a run's checkpoint, or any other model, as a stock Hugging Face folder."""

import copy
from pathlib import Path

import torch
from transformers import PreTrainedModel

from sparsetrain.common.errors import UserError
from sparsetrain.models.failures import explaining
from sparsetrain.models.save import check_destination, save_model
from sparsetrain.models.streamed import skeleton
from sparsetrain.runs.opening import find_saved, open_model, open_tokenizer


def _dequantized(model: PreTrainedModel, source: str) -> PreTrainedModel:
    """The same weights as a plain model's. compressed-tensors leaves its scales beside those that it unpacked."""
    config = copy.deepcopy(model.config)
    scheme = config.to_dict()["quantization_config"]
    groups = (scheme.get("config_groups") or {}).values()
    beyond_weights = [
        group.get(key) for group in groups for key in ("input_activations", "output_activations")
    ]
    if (
        not groups
        or any(beyond_weights)
        or scheme.get("kv_cache_scheme")
        or scheme.get("transform_config")
    ):
        raise UserError(
            f"{source} is quantized in a way that no plain model computes. Use its folder as it is."
        )
    del config.quantization_config
    stored = model.state_dict()
    weights = {name: stored[name] for name in skeleton(config, model.dtype).state_dict()}
    with explaining(f"Cannot unpack {source}"):
        plain = type(model).from_pretrained(
            None, config=config, state_dict=weights, dtype=model.dtype
        )
    plain.generation_config = model.generation_config
    return plain


def export(source: str, out: Path, dtype: torch.dtype | None) -> str:
    """Returns a sentence on what was written."""
    check_destination(out)
    saved, tokenizer = find_saved(source), open_tokenizer(source)
    model = open_model(saved.path if saved else source, dtype=dtype)
    if getattr(model.config, "quantization_config", None):
        model = _dequantized(model, source)
    save_model(model, tokenizer, out)
    what = f"step {saved.step:,} of {saved.folder.path}" if saved else source
    activation = f", {model.config.hidden_act}" if hasattr(model.config, "hidden_act") else ""
    return f"Wrote {what} to {out}: {type(model).__name__}{activation}, {str(model.dtype).removeprefix('torch.')}."

"""A run's checkpoint as a stock Hugging Face model, and one way to open whatever a user calls a model."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.data.tokenizer import load_tokenizer
from sparsetrain.models.failures import explaining
from sparsetrain.models.load import generation_config, load_architecture, load_model, load_model_tokenizer
from sparsetrain.models.save import check_destination, save_model
from sparsetrain.training.checkpoint_checks import check_belongs
from sparsetrain.training.checkpoint_files import joined, list_checkpoints, open_checkpoint
from sparsetrain.training.run_folder import RunFolder


class _Saved(NamedTuple):
    folder: RunFolder
    path: Path
    step: int


def _find(source: str | Path) -> _Saved | None:
    """A run stands for its last checkpoint. Returns None for anything that is not ours."""
    path = user_path(source)
    if path.suffix == ".ckpt" and path.exists():
        folder = RunFolder(path.absolute().parent.parent)
        steps = [step for step, found in list_checkpoints(folder.path).items() if found == path.absolute()]
        if folder.facts() is None or not steps:
            raise UserError(f"{source} is not among a run's checkpoints. The run holds its architecture and tokenizer.")
        step = steps[0]
    elif (folder := RunFolder(path)).facts() is not None:
        step, last = folder.last_checkpoint()
        if last is None:
            raise UserError(f"{source} has no checkpoint yet.")
        path = last
    else:
        return None
    if step < (needed := folder.config().sparsity.relu_steps or 0):
        raise UserError(
            f"{source} is between SiLU and ReLU, at step {step} of sparsity.relu_steps={needed}, and no stock model "
            f"computes that. Train it to step {needed} first."
        )
    return _Saved(folder, path, step)


def _stock_model(saved: _Saved, dtype: torch.dtype | None) -> PreTrainedModel:
    config, checkpoint = saved.folder.architecture(), open_checkpoint(saved.path)
    check_belongs(checkpoint, saved.path, saved.folder.id, config)
    stored = checkpoint["state_dict"]
    skipped = "model.lm_head.weight" if config.tie_word_embeddings else None
    weights = {name.removeprefix("model."): joined(tensor) for name, tensor in stored.items() if name != skipped}
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with explaining(f"{saved.path} does not fit its run's model"):
        model: PreTrainedModel = kind.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype or torch.float32
        )
    if (saved.folder.path / run_files.MODEL / "generation_config.json").is_file():
        model.generation_config = generation_config(saved.folder.path / run_files.MODEL)
    return model


def open_architecture(source: str | Path) -> PreTrainedConfig:
    return saved.folder.architecture() if (saved := _find(source)) else load_architecture(source)


def open_tokenizer(source: str | Path) -> PreTrainedTokenizerFast:
    saved = _find(source)
    return load_tokenizer(saved.folder.path / run_files.TOKENIZER) if saved else load_model_tokenizer(source)


def open_model(
    source: str | Path, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """`source` is a run, one of its checkpoints, a Hugging Face folder or a Hub name."""
    saved = _find(source)
    return _stock_model(saved, dtype).to(device) if saved else load_model(source, device=device, dtype=dtype)  # type: ignore[arg-type]


def export(source: str, out: Path, dtype: torch.dtype | None) -> str:
    """Returns a sentence on what was written."""
    check_destination(out)
    saved, tokenizer = _find(source), open_tokenizer(source)
    model = open_model(saved.path if saved else source, dtype=dtype)
    save_model(model, tokenizer, out)
    what = f"step {saved.step:,} of {saved.folder.path}" if saved else source
    activation = f", {model.config.hidden_act}" if hasattr(model.config, "hidden_act") else ""
    return f"Wrote {what} to {out}: {type(model).__name__}{activation}, {str(model.dtype).removeprefix('torch.')}."

"""One way to open whatever a user calls a model: a run, a checkpoint, a Hugging Face folder or a Hub name."""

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
from sparsetrain.models.load import (
    generation_config,
    load_architecture,
    load_model,
    load_model_tokenizer,
)
from sparsetrain.runs.checkpoint_checks import check_belongs
from sparsetrain.runs.checkpoint_files import (
    checkpoint_step,
    joined,
    list_checkpoints,
    open_checkpoint,
)
from sparsetrain.runs.folder import RunFolder


class Saved(NamedTuple):
    folder: RunFolder
    path: Path
    step: int

    def weights(self) -> dict[str, Any]:
        """As the trainer names them. Those of a sharded checkpoint still need `joined`."""
        checkpoint = open_checkpoint(self.path)
        check_belongs(checkpoint, self.path, self.folder.id, self.folder.architecture())
        return dict(checkpoint["state_dict"])


def _named_checkpoint(folder: RunFolder, path: Path) -> tuple[int, Path]:
    """Its number may lack the leading zeros."""
    if folder.facts() is None or path.absolute().parent.name != run_files.CHECKPOINTS:
        raise UserError(
            f"{path} is not among a run's checkpoints. The run holds its architecture and tokenizer."
        )
    saved, step = list_checkpoints(folder.path), checkpoint_step(path)
    if step is None or step not in saved:
        raise UserError(
            f"{path} is not among a run's checkpoints. That run has the steps {list(saved)}."
        )
    return step, saved[step]


def find_saved(source: str | Path) -> Saved | None:
    """A run stands for its last checkpoint. Returns None for anything that is not ours."""
    if not run_files.is_trained_model(path := user_path(source)):
        return None
    if (folder := RunFolder(path)).facts() is None:
        folder = RunFolder(path.absolute().parent.parent)
        step, path = _named_checkpoint(folder, path)
    else:
        step, last = folder.last_checkpoint()
        if last is None:
            raise UserError(f"{source} has no checkpoint yet.")
        path = last
    if step < (needed := folder.config().sparsity.relu_steps or 0):
        raise UserError(
            f"{source} is between SiLU and ReLU, at step {step} of sparsity.relu_steps={needed}, and no stock model "
            f"computes that. Train it to step {needed} first."
        )
    return Saved(folder, path, step)


def _stock_model(saved: Saved, dtype: torch.dtype | None) -> PreTrainedModel:
    config, stored = saved.folder.architecture(), saved.weights()
    skipped = "model.lm_head.weight" if config.tie_word_embeddings else None
    weights = {
        name.removeprefix("model."): joined(tensor)
        for name, tensor in stored.items()
        if name != skipped
    }
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with explaining(f"{saved.path} does not fit its run's model"):
        model: PreTrainedModel = kind.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype or torch.float32
        )
    if (saved.folder.path / run_files.MODEL / "generation_config.json").is_file():
        model.generation_config = generation_config(saved.folder.path / run_files.MODEL)
    return model


def open_architecture(source: str | Path) -> PreTrainedConfig:
    return (
        saved.folder.architecture() if (saved := find_saved(source)) else load_architecture(source)
    )


def open_tokenizer(source: str | Path) -> PreTrainedTokenizerFast:
    saved = find_saved(source)
    return (
        load_tokenizer(saved.folder.path / run_files.TOKENIZER)
        if saved
        else load_model_tokenizer(source)
    )


def open_model(
    source: str | Path, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> PreTrainedModel:
    saved = find_saved(source)
    return (
        _stock_model(saved, dtype).to(device)
        if saved
        else load_model(source, device=device, dtype=dtype)
    )  # type: ignore[arg-type]

"""Open whatever a user calls a model: a run, a checkpoint, a Hugging Face folder or a Hub name.

A run stands for its last checkpoint, and is opened as a stock `transformers` model. Anything that
is neither a run nor a checkpoint is passed on to `models.load`.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.data.tokenizer import load_tokenizer
from sparsetrain.models.activation import drop_start
from sparsetrain.models.files import as_user_error
from sparsetrain.models.load import (
    load_architecture,
    load_generation_config,
    load_model,
    load_model_tokenizer,
)
from sparsetrain.runs.checkpoint_files import (
    DamagedCheckpointError,
    assemble_tensors,
    check_belongs_to_run,
    checkpoint_step,
    list_checkpoints,
    open_checkpoint,
    verify_checkpoint,
)
from sparsetrain.runs.folder import RunFolder


class RunCheckpoint(NamedTuple):
    """One checkpoint, with the run that holds its architecture and tokenizer."""

    folder: RunFolder
    path: Path
    step: int

    def open(self) -> dict[str, Any]:
        """Return the checkpoint's contents, once it is found to be whole and to be its run's."""
        try:
            verify_checkpoint(self.path)
            checkpoint = open_checkpoint(self.path)
        except DamagedCheckpointError as error:
            paths = list_checkpoints(self.folder.path)
            earlier = [path for step, path in paths.items() if step < self.step]
            advice = f"Name {earlier[-1]} instead." if earlier else "The run has no earlier one."
            raise DamagedCheckpointError(f"{error} {advice}") from error
        check_belongs_to_run(
            checkpoint, self.path, self.folder.id_at(self.step), self.folder.architecture()
        )
        return checkpoint

    def weights(self) -> dict[str, Any]:
        """Return the `state_dict`, whose names are the Hugging Face ones with `model.` in front.

        The tensors of a sharded checkpoint are still in pieces, one for each rank.
        """
        return dict(self.open()["state_dict"])


def open_model(
    source: str | Path, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Load a model as a stock `transformers` one.

    Args:
        source: A run, a checkpoint, a Hugging Face folder or a Hub name.
        device: Where to put the weights.
        dtype: The dtype of the weights, or None for the stored one, which is fp32 for a run.
    """
    if checkpoint := find_checkpoint(source):
        return _load_stock_model(checkpoint, dtype).to(device)  # type: ignore[arg-type]
    return load_model(source, device=device, dtype=dtype)


def open_architecture(source: str | Path) -> PreTrainedConfig:
    """Return the Hugging Face config of a model, without loading its weights."""
    if checkpoint := find_checkpoint(source):
        return checkpoint.folder.architecture()
    return load_architecture(source)


def open_tokenizer(source: str | Path) -> PreTrainedTokenizerFast:
    """Return the tokenizer of a model."""
    if checkpoint := find_checkpoint(source):
        return load_tokenizer(checkpoint.folder.path / run_files.TOKENIZER)
    return load_model_tokenizer(source)


def find_checkpoint(source: str | Path) -> RunCheckpoint | None:
    """Return the checkpoint that `source` names, or None if it is neither a run nor a checkpoint.

    A checkpoint from the middle of a change from SiLU to ReLU is refused.
    """
    checkpoint = locate_checkpoint(source)
    if checkpoint is None:
        return None
    relu_steps = checkpoint.folder.config().sparsity.relu_steps or 0
    if checkpoint.step < relu_steps:
        raise UserError(
            f"{source} is between SiLU or GELU and ReLU, at step {checkpoint.step} of "
            f"sparsity.relu_steps={relu_steps}, and no stock model computes that. "
            f"Train it to step {relu_steps} first."
        )
    return checkpoint


def locate_checkpoint(source: str | Path) -> RunCheckpoint | None:
    """Return what `find_checkpoint` does, even if no stock model computes it."""
    path = user_path(source)
    if not run_files.is_trained_model(path):
        return None
    folder = RunFolder(path)
    if folder.metadata() is None:
        return _find_named_checkpoint(path)
    step, last = folder.last_checkpoint()
    if last is None:
        raise UserError(f"{source} has no checkpoint yet.")
    return RunCheckpoint(folder, last, step)


def _find_named_checkpoint(path: Path) -> RunCheckpoint:
    """Return the checkpoint `RUN/checkpoints/step-N.ckpt`, where N may lack its leading zeros."""
    parent = path.absolute().parent
    folder = RunFolder(parent.parent)
    if folder.metadata() is None or parent.name != run_files.CHECKPOINTS:
        raise UserError(
            f"{path} is not among a run's checkpoints. A checkpoint needs its run, which holds "
            "the architecture and the tokenizer."
        )
    paths_by_step = list_checkpoints(folder.path)
    step = checkpoint_step(path)
    if step is None or step not in paths_by_step:
        raise UserError(
            f"{path} is not among a run's checkpoints. "
            f"That run has the steps {list(paths_by_step)}."
        )
    return RunCheckpoint(folder, paths_by_step[step], step)


def _load_stock_model(checkpoint: RunCheckpoint, dtype: torch.dtype | None) -> PreTrainedModel:
    config = checkpoint.folder.architecture()
    drop_start(config)
    stored = checkpoint.weights()
    if config.tie_word_embeddings:
        stored.pop("model.lm_head.weight", None)  # `transformers` ties it to the embeddings again
    weights = {
        name.removeprefix("model."): assemble_tensors(tensor) for name, tensor in stored.items()
    }

    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with as_user_error(f"{checkpoint.path} does not fit its run's model"):
        model: PreTrainedModel = model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype or torch.float32
        )
    # A run that began from a pretrained model keeps that model's generation config.
    model_folder = checkpoint.folder.path / run_files.MODEL
    if (model_folder / "generation_config.json").is_file():
        model.generation_config = load_generation_config(model_folder)
    return model

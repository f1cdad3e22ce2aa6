"""The names in a training run's folder."""

from pathlib import Path

from sparsetrain.common.errors import UserError

MARKER = "sparsetrain-run.json"
CONFIG = "config.yaml"
MODEL = "model"
TOKENIZER = "tokenizer"  # apart from the model, whose type can make `transformers` load another tokenizer class
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
DROPPED_METRICS = "metrics-dropped.jsonl"

WRITTEN_BY_US = (CONFIG, MODEL, TOKENIZER, CHECKPOINTS, METRICS, DROPPED_METRICS)


def belongs_to_a_run(file: Path) -> bool:
    ours = (MARKER, "wandb", *WRITTEN_BY_US)
    return any(
        path.name in ours and (path.parent / MARKER).is_file() for path in (file, *file.parents)
    )


def is_run_or_checkpoint(path: Path) -> bool:
    in_a_run = (path.absolute().parent.parent / MARKER).is_file()
    return (path / MARKER).is_file() or (path.suffix == ".ckpt" and (in_a_run or path.exists()))


def is_trained_model(path: Path) -> bool:
    """Whether it is a run or a checkpoint. A part of a run is refused, or it would pass for a Hugging Face folder."""
    if path.name in (MODEL, TOKENIZER, CHECKPOINTS) and (path.parent / MARKER).is_file():
        raise UserError(f"{path} is only a part of a run. Name {path.parent}.")
    return is_run_or_checkpoint(path)

"""The names in a training run's folder."""

from pathlib import Path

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
    return any(path.name in ours and (path.parent / MARKER).is_file() for path in (file, *file.parents))


def is_run_or_checkpoint(path: Path) -> bool:
    return (path / MARKER).is_file() or (path.suffix == ".ckpt" and path.exists())

"""The names of the files in a run's folder, and tests for whether a path belongs to a run.

They are here, and not in `runs/`, because the model and text loaders also need to recognize a run.
"""

from pathlib import Path

from sparsetrain.common.errors import UserError

MARKER = "sparsetrain-run.json"  # marks a folder as a run, and holds its metadata
CONFIG = "config.yaml"
MODEL = "model"  # the Hugging Face config, without weights
# The tokenizer has a folder of its own, because a model's config beside it can make `transformers`
# load another tokenizer class.
TOKENIZER = "tokenizer"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
DROPPED_METRICS = "metrics-dropped.jsonl"  # rows of steps that a resumed run took again

CONTENTS = (CONFIG, MODEL, TOKENIZER, CHECKPOINTS, METRICS, DROPPED_METRICS)
"""What a run writes beside its marker."""


def _is_run(folder: Path) -> bool:
    return (folder / MARKER).is_file()


def belongs_to_a_run(file: Path) -> bool:
    """Return whether a run wrote `file`. A user's own files in a run's folder do not count."""
    names = (MARKER, "wandb", *CONTENTS)
    return any(path.name in names and _is_run(path.parent) for path in (file, *file.parents))


def is_run_or_checkpoint(path: Path) -> bool:
    """Return whether `path` names a run or a checkpoint. Inside a run, that need not exist."""
    is_inside_run = _is_run(path.absolute().parent.parent)
    is_checkpoint = path.suffix == ".ckpt" and (is_inside_run or path.exists())
    return _is_run(path) or is_checkpoint


def is_trained_model(path: Path) -> bool:
    """Return whether `path` names a run or a checkpoint, and refuse a subfolder of a run.

    Such a subfolder would otherwise be taken for a Hugging Face folder.
    """
    if path.name in (MODEL, TOKENIZER, CHECKPOINTS) and _is_run(path.parent):
        raise UserError(f"{path} is only a part of a run. Name {path.parent}.")
    return is_run_or_checkpoint(path)

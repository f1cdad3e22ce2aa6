"""Start a run from another run's checkpoint, with its optimizer, controller and place in the text.

A branch's folder is made to look as if the branch itself had trained up to that checkpoint. From
then on it resumes like any other run, and does not need its parent.
"""

import contextlib
import logging
import os
import shutil

from transformers import PreTrainedConfig

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import atomic
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus, prepare_corpus
from sparsetrain.data.data_source import SourceRecord
from sparsetrain.data.mixture import Shift, count_taken
from sparsetrain.models.families import LEARNED_POSITION_FAMILIES
from sparsetrain.runs.checkpoint_files import RUN_ID_KEY, check_resumable, checkpoint_path
from sparsetrain.runs.folder import BranchPoint, RunFolder, append_rows, describe_changes
from sparsetrain.runs.opening import RunCheckpoint, locate_checkpoint, open_tokenizer

# The prefixes of the config keys that the checkpoint itself depends on.
_FIXED_KEYS = (
    "model.",
    "data.tokenizer",
    "data.vocab_size",
    "optim.name",
    "optim.betas",
    "optim.eps",
    "optim.weight_decay",
    "optim.momentum",
    "optim.block_size",
    "optim.damping",
    "sparsity.relu_steps",
)

log = logging.getLogger(__name__)


def find_parent(config: Config) -> RunCheckpoint | None:
    """Return the checkpoint of `run.branch_from`, or None unless a branch has yet to be made.

    Raises:
        UserError: There is no such checkpoint, or `config` cannot continue from it.
    """
    source = config.run.branch_from
    if source is None or RunFolder(config.run.dir).has_started():
        return None
    parent = locate_checkpoint(source)
    if parent is None:
        raise UserError(f"run.branch_from is {source}, which is neither a run nor a checkpoint.")
    if config.train.steps <= parent.step:
        raise UserError(
            f"{parent.path} holds step {parent.step}, and a branch counts on from there. "
            f"train.steps must be more, not {config.train.steps}."
        )

    old = parent.folder.config()
    changes = describe_changes(old, config)
    forbidden = [text for key, text in changes.items() if key.startswith(_FIXED_KEYS)]
    if old.sparsity.coefficient is not None and config.sparsity.coefficient is None:
        forbidden.append(changes["sparsity.coefficient"])  # It has no steered value to go on from.
    if forbidden:
        raise UserError(
            f"A branch cannot differ from its parent in this: {'; '.join(forbidden)}. Start from "
            f"{parent.folder.path / run_files.CONFIG}, or take only the weights with "
            "model.pretrained."
        )
    if config.optim.schedule == "cooldown" and any(
        row["step"] == parent.step and row.get("train/lr") == 0 for row in parent.folder.iter_rows()
    ):
        raise UserError(
            f"{parent.path} was saved at a learning rate of zero, so a cooldown from it would "
            "learn nothing. Name an earlier checkpoint, or take another optim.schedule."
        )
    return parent


def inherited_records(parent: RunFolder, config: Config) -> list[SourceRecord | None]:
    """Return how the parent read each of the config's sources, or None for a source that is new."""
    names = parent.config().data.paths
    records = dict(zip(names, parent.source_records(len(names)) or [], strict=False))
    return [records.get(name) for name in config.data.paths]


def inherited_architecture(run: RunFolder, config: Config) -> PreTrainedConfig:
    """Return a run's architecture, with a context that is long enough for `data.seq_len`."""
    architecture = run.architecture()
    positions = architecture.max_position_embeddings
    if config.data.seq_len > positions:
        if architecture.model_type in LEARNED_POSITION_FAMILIES:
            raise UserError(
                f"{run.path} has embeddings for {positions} positions, "
                f"but data.seq_len is {config.data.seq_len}."
            )
        architecture.max_position_embeddings = config.data.seq_len
    return architecture


def create_branch(config: Config, corpus: Corpus) -> None:
    """If the new run in `run.dir` is a branch, give it its parent's checkpoint and metrics."""
    # Look again, since a parent that is still training may have saved while the text was prepared.
    parent = find_parent(config)
    if parent is None:
        return
    checkpoint = parent.open()
    check_resumable(checkpoint, parent.path, parent.step, config.optim.name)
    log.info("Branching from %s.", parent.path)
    for key, change in describe_changes(parent.folder.config(), config).items():
        if key != "run.branch_from":
            log.info("Unlike in the parent: %s.", change)

    folder = RunFolder(config.run.dir)
    parent_id = checkpoint.get(RUN_ID_KEY, parent.folder.id)
    shifts = _continue_sources(parent, config, corpus)
    folder.set_branch_point(BranchPoint(parent_id, parent.step, shifts))
    with contextlib.suppress(FileNotFoundError):  # Only a run from a pretrained model has this.
        name = f"{run_files.MODEL}/generation_config.json"
        shutil.copyfile(parent.folder.path / name, folder.path / name)

    # The checkpoint gets its name first, because a run with metrics alone would start from step 0.
    with atomic(folder.path / run_files.METRICS) as metrics:
        append_rows(metrics, (r for r in parent.folder.iter_rows() if r["step"] <= parent.step))
        with atomic(checkpoint_path(folder.path, parent.step)) as copy:
            if parent.path.is_dir():
                shutil.copytree(parent.path, copy, copy_function=_link_or_copy)
            else:
                _link_or_copy(parent.path, copy)


def _link_or_copy(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Make a hard link where the file system allows one. No checkpoint is ever changed in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _continue_sources(parent: RunCheckpoint, config: Config, corpus: Corpus) -> list[Shift]:
    """Return the shifts with which each source goes on where the parent left it, or else starts."""
    old = parent.folder.config()
    old_taken = count_taken(_mixture_weights(parent.folder), parent.step * old.train.batch_size)
    if point := parent.folder.branch_point():
        old_shifts = point.shifts
    else:
        old_shifts = [Shift(index, 0) for index in range(len(old_taken))]

    # A list, because a source may be named twice.
    unmatched = list(zip(old.data.paths, old_shifts, old_taken, strict=True))
    taken = count_taken(corpus.train.weights, parent.step * config.train.batch_size)
    shifts = []
    for index, name in enumerate(config.data.paths):
        match = next((entry for entry in unmatched if entry[0] == name), None)
        if match is None:
            shifts.append(Shift(index, -taken[index]))
        else:
            unmatched.remove(match)
            _, shift, count = match
            shifts.append(Shift(shift.shuffle, shift.offset + count - taken[index]))
    return shifts


def _mixture_weights(run: RunFolder) -> list[float]:
    """Return the weights of a run's sources. Release 0.1.0 did not record those that go by size."""
    config = run.config()
    settings = config.data
    if weights := (run.metadata() or {}).get("weights") or settings.weights:
        return list(weights)
    if len(settings.paths) == 1:
        return [1]
    records = run.source_records(len(settings.paths))
    return prepare_corpus(settings, 0, 1, open_tokenizer(run.path), records).train.weights

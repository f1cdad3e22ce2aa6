"""A run's folder: read it, create it, and decide whether a config may resume the run in it.

Repeating a training command resumes its run. So before anything is written, the config, the text
and the model are compared with what the folder recorded, and a different run is refused. The names
of the folder's files are in `common.run_files`.
"""

import contextlib
import dataclasses
import json
import logging
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerFast

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import (
    atomic,
    remove,
    remove_partial,
    user_path,
    write_json,
    write_text,
)
from sparsetrain.common.ranks import Ranks
from sparsetrain.common.text import open_text
from sparsetrain.common.versions import format_header, read_versioned_json
from sparsetrain.config.deepspeed_json import user_deepspeed_config
from sparsetrain.config.load import flatten, load_config, to_yaml
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus
from sparsetrain.data.data_source import SourceRecord
from sparsetrain.data.mixture import Shift
from sparsetrain.models.files import as_user_error, diagnose_files
from sparsetrain.runs.checkpoint_files import (
    DamagedCheckpointError,
    check_belongs_to_run,
    check_resumable,
    list_checkpoints,
    open_checkpoint,
    verify_checkpoint,
)

_FORMAT = "run"
_VERSION = 1

# The prefixes of the config keys that may differ between the nodes of one job. The text and the
# model are compared by content instead of by path.
_MAY_DIFFER_BETWEEN_NODES = (
    "run.dir",
    "model.config",
    "data.path",
    "data.tokenizer",
    "data.cache_dir",
    "wandb.",
)
# The prefixes of the config keys that may change when a run resumes.
_MAY_CHANGE_ON_RESUME = (
    *_MAY_DIFFER_BETWEEN_NODES,
    "run.log_every",
    "run.save_every",
    "run.keep_",
    "train.steps",
    "train.micro_batch_size",
    "train.accelerator",
    "train.precision",
    "train.fp8",
    "train.compile",
    "train.activation_checkpointing",
    "train.slice_sparse_path",
    "train.recompute_dense_path",
    "train.validate_every",
    "train.validation_sequences",
    "train.strategy",
    "train.devices",
    "train.nodes",
    "train.offload",
    "train.deepspeed",
    "optim.rewarmup_steps",
    "optim.root_every",
    "sparsity.path",
)

log = logging.getLogger(__name__)


class BranchPoint(NamedTuple):
    """Where a branch left its parent."""

    parent_id: str
    step: int
    shifts: list[Shift]


class RunFolder:
    """The folder `run.dir`, which need not exist or hold a run yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)

    # Reading

    def metadata(self) -> dict[str, Any] | None:
        """Return the content of the run's marker file, or None if no run has started here.

        Its keys are `id`, `tokens` (the corpus's fingerprint), `sources` (how each was read),
        `weights` (of the sources) and `deepspeed` (what the user's DeepSpeed JSON set). It may also
        have `wandb_id` and `branch`.
        """
        marker = self.path / run_files.MARKER
        if not marker.is_file():
            return None
        return read_versioned_json(marker, _FORMAT, _VERSION, id=str, tokens=str)

    @property
    def id(self) -> str:
        """The random id that ties checkpoints and W&B runs to this run, which must have started."""
        return str((self.metadata() or {})["id"])

    @property
    def wandb_id(self) -> str:
        """The id of the run in W&B. It differs from `id` if a sweep gave it, or it was deleted."""
        return str((self.metadata() or {}).get("wandb_id", self.id))

    def set_wandb_id(self, wandb_id: str) -> None:
        if wandb_id != self.wandb_id:
            self._update_metadata(wandb_id=wandb_id)

    def branch_point(self) -> BranchPoint | None:
        """Return where this run left its parent, or None if it is no branch."""
        stored = (self.metadata() or {}).get("branch")
        if stored is None:
            return None
        try:
            shifts = [Shift(*map(int, shift)) for shift in stored["shifts"]]
            return BranchPoint(stored["parent_id"], int(stored["step"]), shifts)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{self.path / run_files.MARKER} has no proper branch.") from error

    def set_branch_point(self, point: BranchPoint) -> None:
        self._update_metadata(branch=point._asdict())

    def _update_metadata(self, **values: Any) -> None:
        write_json(self.path / run_files.MARKER, (self.metadata() or {}) | values)

    def id_at(self, step: int) -> str:
        """Return the id in the checkpoint of `step`. A branch's first one is its parent's."""
        point = self.branch_point()
        return point.parent_id if point and point.step == step else self.id

    def config(self, overrides: list[str] | None = None) -> Config:
        """Return the config of the run's last start, with any `key=value` overrides applied."""
        if self.metadata() is None:
            raise UserError(f"{self.path} holds no sparsetrain run.")
        return load_config(self.path / run_files.CONFIG, overrides or [])

    def source_records(self, count: int) -> list[SourceRecord] | None:
        """Return how the run read each of its `count` sources, or None if it has not begun."""
        metadata = self.metadata()
        if metadata is None or not self.has_started():
            return None
        # The first reading rules left no record.
        stored = metadata.get("sources", [{"rules": 1}] * count)
        try:
            records = [SourceRecord(**record) for record in stored]
        except TypeError as error:
            raise UserError(f"{self.path / run_files.MARKER} has no proper sources.") from error
        return records if len(records) == count else None

    def architecture(self) -> PreTrainedConfig:
        """Return the Hugging Face config of the run's model."""
        folder = self.path / run_files.MODEL
        with (
            diagnose_files(folder, ("config.json",)),
            as_user_error(f"Cannot read the run's architecture in {folder}"),
        ):
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def last_checkpoint(self) -> tuple[int, Path | None]:
        """Return the step and the path of the latest checkpoint, or (0, None) if there is none."""
        return max(list_checkpoints(self.path).items(), default=(0, None))

    def rows(self) -> list[dict[str, Any]]:
        """Return all of `iter_rows` at once, which takes much memory for a long run."""
        return list(self.iter_rows())

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of metrics. Lines with no step, or cut short by a kill, are skipped."""
        file = self.path / run_files.METRICS
        if not file.is_file():
            return
        with open_text(file) as lines:
            for line in lines:
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(row, dict) and isinstance(row.get("step"), int | float):
                    yield row

    def has_started(self) -> bool:
        """Return whether a step was saved or logged. Until then, any config may take the folder."""
        if self.metadata() is None:
            return False
        return bool(list_checkpoints(self.path)) or any(self.iter_rows())

    # Checking a config, without writing anything

    def resolve_revival(self, config: Config) -> None:
        """Replace `sparsity.revive=null` in `config` with true or false.

        A run that resumes keeps its value. A new run revives dead neurons only if it starts from
        scratch, since a pretrained neuron that is silent on this text may be useful on another.
        """
        if config.sparsity.revive is not None:
            return
        if self.has_started():
            config.sparsity.revive = self.config().sparsity.revive
        else:
            config.sparsity.revive = config.model.pretrained is None

    def check(self, config: Config) -> list[str]:
        """Raise a `UserError` unless `config` may start or resume a run in this folder.

        Returns:
            A description of each permitted change from the config of the last start.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run.dir is {self.path}, which is a file.")
        if self.metadata() is None:
            self._check_no_foreign_files()
            return []
        if not self.has_started():
            return []

        changes = describe_changes(self.config(), config)
        forbidden = [changes[key] for key in changes if not key.startswith(_MAY_CHANGE_ON_RESUME)]
        if forbidden:
            raise self._another_run_error("; ".join(forbidden))
        last_step, _ = self.last_checkpoint()
        if config.run.branch_from is not None and not last_step:
            raise self._refusal_error("is a branch that has lost all its checkpoints")
        if last_step > config.train.steps:
            raise self._refusal_error(
                f"has reached step {last_step}, past train.steps={config.train.steps}"
            )
        return list(changes.values())

    def _check_no_foreign_files(self) -> None:
        """Refuse a folder that is a Hugging Face model, or has files that a run would overwrite."""
        names = (*run_files.CONTENTS, "config.json")
        if foreign := [name for name in names if (self.path / name).exists()]:
            raise self._refusal_error(f"has {', '.join(foreign)}, which no run wrote there")

    def _check_resumable(
        self,
        metadata: dict[str, Any],
        config: Config,
        corpus: Corpus,
        architecture: PreTrainedConfig,
    ) -> None:
        """Refuse to resume with other tokens or another model."""
        if metadata["tokens"] != corpus.fingerprint:
            raise self._another_run_error("it was trained on other text, or with another tokenizer")
        if keys := _differing_keys(self.architecture(), architecture):
            raise self._another_run_error(f"its model differs in {', '.join(keys)}")

    def _fall_back_to_whole_checkpoint(
        self, config: Config, architecture: PreTrainedConfig
    ) -> None:
        """Check the last whole checkpoint against the run, and then set any later ones aside."""
        damaged = {}
        for step, path in reversed(list_checkpoints(self.path).items()):
            try:
                verify_checkpoint(path)
                checkpoint = open_checkpoint(path)
            except DamagedCheckpointError as error:
                damaged[path] = str(error)
                continue
            if step < config.train.steps:
                check_belongs_to_run(checkpoint, path, self.id_at(step), architecture)
                check_resumable(checkpoint, path, step, config.optim.name)
            break
        else:
            if damaged:
                raise UserError(
                    f"{' '.join(damaged.values())} The run has no whole checkpoint, and nothing "
                    f"was changed. Restore one, or choose another run.dir."
                )
        for path, problem in damaged.items():
            aside = path.with_name(f"{path.name}.damaged")
            if aside.exists():
                remove(aside)
            path.rename(aside)
            log.warning(
                "Warning: %s It is now named %s, and the run goes back to step %d.",
                problem,
                aside.name,
                step,
            )

    def _refusal_error(self, reason: str) -> UserError:
        return UserError(f"{self.path} {reason}. Nothing was changed. Choose another run.dir.")

    def _another_run_error(self, difference: str) -> UserError:
        return self._refusal_error(f"holds another run: {difference}")

    # Training in the folder

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder's lock, or raise a `UserError` at once if another process holds it."""
        self.path.mkdir(parents=True, exist_ok=True)
        file_lock = filelock.FileLock(self.path / ".lock")
        try:
            file_lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise self._refusal_error("is in use: a process is training in it now") from error
        try:
            yield
        finally:
            file_lock.release()

    @contextlib.contextmanager
    def open_for_training(
        self,
        config: Config,
        corpus: Corpus,
        architecture: PreTrainedConfig,
        ranks: Ranks,
        on_create: Callable[[], None],
    ) -> Iterator[None]:
        """Create or resume the run, and hold its lock during the `with` block.

        Every rank must call this. Rank 0 takes the lock and writes the folder, and calls
        `on_create` if the run is new. Then all ranks check that they see that same folder, and have
        the same config and tokens.
        """
        ranks.gather(None)  # A rank that is still checking the folder must not see it half written.
        with contextlib.ExitStack() as stack:
            with ranks.fail_together():
                if ranks.is_rank_zero:
                    stack.enter_context(self.lock())
                    self._create_or_resume(config, corpus, architecture)
                    if not self.has_started():
                        on_create()
            with ranks.fail_together():
                if self.path.is_dir():
                    list(self.path.iterdir())  # makes a network file system refresh its cache
                view = _RankView(
                    run_id=(self.metadata() or {}).get("id"),
                    last_step=self.last_checkpoint()[0],
                    token_fingerprint=corpus.fingerprint,
                    config=flatten(config),
                )
            _check_ranks_agree(ranks.gather(view))
            yield

    def _create_or_resume(
        self, config: Config, corpus: Corpus, architecture: PreTrainedConfig
    ) -> None:
        changes = self.check(config)
        metadata = self.metadata()
        deepspeed = user_deepspeed_config(config.train)
        if metadata is not None and self.has_started():
            self._check_resumable(metadata, config, corpus, architecture)
            self._fall_back_to_whole_checkpoint(config, architecture)
            self._resume(metadata, deepspeed, changes)
        else:
            self._create(corpus, architecture, deepspeed)
        write_text(self.path / run_files.CONFIG, to_yaml(config))
        remove_partial(self.path)
        remove_partial(self.path / run_files.CHECKPOINTS)

    def _create(
        self, corpus: Corpus, architecture: PreTrainedConfig, deepspeed: dict[str, Any]
    ) -> None:
        metadata = format_header(_FORMAT, _VERSION) | {
            "id": uuid.uuid4().hex[:12],
            "tokens": corpus.fingerprint,
            "sources": [dataclasses.asdict(record) for record in corpus.records],
            "weights": corpus.train.weights,
            "deepspeed": deepspeed,
        }
        write_json(self.path / run_files.MARKER, metadata)
        self._save_subfolder(run_files.MODEL, architecture)
        self._save_subfolder(run_files.TOKENIZER, corpus.tokenizer)

    def _save_subfolder(
        self, name: str, content: PreTrainedConfig | PreTrainedTokenizerFast
    ) -> None:
        # An earlier start that took no step may have left this subfolder.
        shutil.rmtree(self.path / name, ignore_errors=True)
        with (
            atomic(self.path / name) as temporary,
            as_user_error(f"Cannot save {self.path / name}"),
        ):
            content.save_pretrained(temporary)

    def _resume(
        self, metadata: dict[str, Any], deepspeed: dict[str, Any], changes: list[str]
    ) -> None:
        """Report what changed since the last start, and rewind the metrics to the checkpoint."""
        old_deepspeed = metadata.get("deepspeed", {})
        if old_deepspeed != deepspeed:
            changes = [*changes, f"DeepSpeed's JSON held {old_deepspeed}, now {deepspeed}"]
            self._update_metadata(deepspeed=deepspeed)
        for change in changes:
            log.warning("Changed since the last start: %s.", change)
        self._rewind_metrics()

    def _rewind_metrics(self) -> None:
        """Set aside the rows after the last checkpoint, since those steps will be logged again."""
        last_step, _ = self.last_checkpoint()
        dropped_count = sum(row["step"] > last_step for row in self.iter_rows())
        if dropped_count:
            file = self.path / run_files.DROPPED_METRICS
            with atomic(file) as temporary:
                if file.exists():
                    shutil.copyfile(file, temporary)
                append_rows(temporary, (r for r in self.iter_rows() if r["step"] > last_step))
            log.warning(
                "No checkpoint lies past step %d, so %d later row(s) move to %s.",
                last_step,
                dropped_count,
                file,
            )
        with atomic(self.path / run_files.METRICS) as temporary:
            append_rows(temporary, (r for r in self.iter_rows() if r["step"] <= last_step))


class _RankView(NamedTuple):
    """What one rank sees in the folder, and what it is about to train on."""

    run_id: str | None
    last_step: int
    token_fingerprint: str
    config: dict[str, Any]


def _check_ranks_agree(views: list[_RankView]) -> None:
    """Raise a `UserError` if any rank's view differs from that of rank 0."""
    expected = views[0]
    for rank, view in enumerate(views):
        if view.run_id != expected.run_id or view.last_step != expected.last_step:
            raise UserError(
                f"Rank {rank} does not see rank 0's run.dir. All nodes must share that folder."
            )
        keys = [
            key
            for key, value in expected.config.items()
            if view.config[key] != value and not key.startswith(_MAY_DIFFER_BETWEEN_NODES)
        ]
        if keys:
            raise UserError(
                f"Rank {rank} and rank 0 were started with different {', '.join(keys)}."
            )
        if view.token_fingerprint != expected.token_fingerprint:
            raise UserError(f"Rank {rank} has other text than rank 0, or another tokenizer.")


def _differing_keys(old: PreTrainedConfig, new: PreTrainedConfig) -> list[str]:
    """Return the public keys of `new` that have another value in `old`, compared as JSON."""
    old_values = json.loads(old.to_json_string(use_diff=False))
    new_values = json.loads(new.to_json_string(use_diff=False))
    return [
        key
        for key, value in new_values.items()
        if not key.startswith("_") and old_values.get(key) != value
    ]


def describe_changes(old: Config, new: Config) -> dict[str, str]:
    """Return a phrase for each key but `run.dir` that has another value in `new`."""
    old_values = flatten(old)
    return {
        key: f"{key} was {_format_value(old_values[key])}, now {_format_value(value)}"
        for key, value in flatten(new).items()
        if old_values[key] != value and key != "run.dir"
    }


def _format_value(value: object) -> str:
    """Return a value for a message, with `null`, `true` and `false` spelled as in a config."""
    return json.dumps(value) if value is None or isinstance(value, bool) else repr(value)


def append_rows(file: Path, rows: Iterator[dict[str, Any]]) -> None:
    """Add rows of metrics to a JSONL file, which is created if it is missing."""
    with file.open("a", encoding="utf-8") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in rows)

"""A run's folder: whose it is, and what is in it."""

import contextlib
import json
import logging
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from transformers import AutoConfig, PreTrainedConfig

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import atomic, remove_partial, user_path, write_json, write_text
from sparsetrain.common.ranks import Ranks
from sparsetrain.common.text import open_text
from sparsetrain.common.versions import read_stamped, stamp
from sparsetrain.config.deepspeed_json import own_settings
from sparsetrain.config.load import flatten, load_config, to_yaml
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus
from sparsetrain.models.failures import explaining, naming_the_file
from sparsetrain.runs.checkpoint_checks import check_belongs, check_continues
from sparsetrain.runs.checkpoint_files import list_checkpoints, open_checkpoint

_FORMAT, _VERSION = "run", 1
# Keys that may differ when a run continues. Text and architecture are compared by content instead.
_MAY_CHANGE = (
    "run.dir", "run.log_every", "run.save_every", "run.keep_checkpoints", "model.config",
    "data.path", "data.tokenizer", "data.cache_dir", "sparsity.path", "wandb.",
    "train.steps", "train.micro_batch_size", "train.accelerator", "train.precision", "train.compile",
    "train.activation_checkpointing", "train.validate_every", "train.validation_sequences",
    "train.strategy", "train.devices", "train.nodes", "train.offload", "train.deepspeed", "optim.root_every",
)  # fmt: skip
# Keys that may differ between the nodes of one start.
_MAY_DIFFER = ("run.dir", "model.config", "data.path", "data.tokenizer", "data.cache_dir", "wandb.")

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)

    def facts(self) -> dict[str, Any] | None:
        """None if no run has started here."""
        marker = self.path / run_files.MARKER
        return (
            read_stamped(marker, _FORMAT, _VERSION, id=str, tokens=str)
            if marker.is_file()
            else None
        )

    @property
    def id(self) -> str:
        return str((self.facts() or {})["id"])

    def config(self, overrides: list[str] | None = None) -> Config:
        if self.facts() is None:
            raise UserError(f"{self.path} holds no sparsetrain run.")
        return load_config(self.path / run_files.CONFIG, overrides or [])

    def architecture(self) -> PreTrainedConfig:
        folder = self.path / run_files.MODEL
        with (
            naming_the_file(folder, ("config.json",)),
            explaining(f"Cannot read the run's architecture in {folder}"),
        ):
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def last_checkpoint(self) -> tuple[int, Path | None]:
        return max(list_checkpoints(self.path).items(), default=(0, None))

    def rows(self) -> list[dict[str, Any]]:
        """The metrics, without a last line that a kill cut short."""
        file, rows = self.path / run_files.METRICS, []
        with open_text(file) if file.is_file() else contextlib.nullcontext(()) as lines:
            for line in lines:
                with contextlib.suppress(ValueError, RecursionError):
                    rows.append(json.loads(line))
        return [
            row
            for row in rows
            if isinstance(row, dict) and isinstance(row.get("step"), int | float)
        ]

    def _has_results(self) -> bool:
        return bool(list_checkpoints(self.path) or self.rows())

    def _refusal(self, why: str) -> UserError:
        return UserError(f"{self.path} {why}. Nothing was changed. Choose another run.dir.")

    def _another_run(self, difference: str) -> UserError:
        return self._refusal(f"holds another run: {difference}")

    def settle(self, config: Config) -> None:
        """Decide what `config` leaves open. A run goes on as it began, and pretrained neurons are not drawn anew."""
        if config.sparsity.revive is None:
            begun = self.facts() is not None and self._has_results()
            config.sparsity.revive = (
                self.config().sparsity.revive if begun else config.model.pretrained is None
            )

    def check(self, config: Config) -> list[str]:
        """Refuse a folder that `config` may not continue in, and return the changes that it may make."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run.dir is {self.path}, which is a file.")
        if self.facts() is None:
            if foreign := [
                name
                for name in (*run_files.WRITTEN_BY_US, "config.json")
                if (self.path / name).exists()
            ]:
                raise self._refusal(f"has {', '.join(foreign)}, which no run wrote there")
            return []
        if not self._has_results():
            return []
        old, new = flatten(self.config()), flatten(config)
        changes = {
            key: f"{key} was {_shown(old[key])}, now {_shown(new[key])}"
            for key in new
            if old[key] != new[key]
        }
        if fixed := [change for key, change in changes.items() if not key.startswith(_MAY_CHANGE)]:
            raise self._another_run("; ".join(fixed))
        if (done := self.last_checkpoint()[0]) > config.train.steps:
            raise self._refusal(f"has reached step {done}, past train.steps={config.train.steps}")
        return list(changes.values())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise self._refusal("is in use: a process is training in it now") from error
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def opened(
        self, config: Config, corpus: Corpus, architecture: PreTrainedConfig, ranks: Ranks
    ) -> Iterator[None]:
        """Rank 0 holds the folder and makes it ready. The others make sure that they are in the same run."""
        with contextlib.ExitStack() as stack:
            with ranks.together():
                if ranks.is_rank_zero:
                    stack.enter_context(self.locked())
                    self._start(config, corpus, architecture)
            with ranks.together():
                if self.path.is_dir():
                    list(self.path.iterdir())  # makes a network file system look again
                seen = (self.facts() or {}).get("id"), self.last_checkpoint()[0]
            _check_alike(ranks.gather((seen, corpus.fingerprint, flatten(config))))
            yield

    def _start(self, config: Config, corpus: Corpus, architecture: PreTrainedConfig) -> None:
        """Set the folder up, or make it ready to continue from its last checkpoint."""
        changes, facts, deepspeed = self.check(config), self.facts(), own_settings(config.train)
        if facts is not None and self._has_results():
            if facts["tokens"] != corpus.fingerprint:
                raise self._another_run("it was trained on other text, or with another tokenizer")
            if differing := _differences(self.architecture(), architecture):
                raise self._another_run(f"its model differs in {', '.join(differing)}")
            step, last = self.last_checkpoint()
            if last is not None and step < config.train.steps:
                check_belongs(checkpoint := open_checkpoint(last), last, self.id, architecture)
                check_continues(checkpoint, last, step, config.optim.name)
            if facts.get("deepspeed", {}) != deepspeed:
                changes.append(
                    f"DeepSpeed's JSON held {facts.get('deepspeed', {})}, now {deepspeed}"
                )
                write_json(self.path / run_files.MARKER, facts | {"deepspeed": deepspeed})
            for change in changes:
                log.warning("Changed since the last start: %s.", change)
            self._rewind_metrics()
        else:
            facts = stamp(_FORMAT, _VERSION) | {
                "id": uuid.uuid4().hex[:12],
                "tokens": corpus.fingerprint,
            }
            write_json(self.path / run_files.MARKER, facts | {"deepspeed": deepspeed})
            for name, part in {
                run_files.MODEL: architecture,
                run_files.TOKENIZER: corpus.tokenizer,
            }.items():
                shutil.rmtree(self.path / name, ignore_errors=True)  # of a start that took no step
                with atomic(self.path / name) as folder:
                    part.save_pretrained(folder)
        write_text(self.path / run_files.CONFIG, to_yaml(config))
        remove_partial(self.path)
        remove_partial(self.path / run_files.CHECKPOINTS)

    def _rewind_metrics(self) -> None:
        """Set aside the rows past the last checkpoint, whose steps will be taken and logged again."""
        done, rows = self.last_checkpoint()[0], self.rows()
        if dropped := [json.dumps(row) + "\n" for row in rows if row["step"] > done]:
            aside = self.path / run_files.DROPPED_METRICS
            write_text(
                aside,
                (aside.read_text(encoding="utf-8") if aside.exists() else "") + "".join(dropped),
            )
            log.warning(
                "No checkpoint lies past step %d, so %d later row(s) move to %s.",
                done,
                len(dropped),
                aside,
            )
        write_text(
            self.path / run_files.METRICS,
            "".join(json.dumps(r) + "\n" for r in rows if r["step"] <= done),
        )


def _check_alike(views: list[tuple[Any, str, dict[str, Any]]]) -> None:
    """Each rank's view is of the folder, the tokens and the config."""
    folder, tokens, config = views[0]
    for rank, (its_folder, its_tokens, its_config) in enumerate(views):
        if its_folder != folder:
            raise UserError(
                f"Rank {rank} does not see rank 0's run.dir. All nodes must share that folder."
            )
        if keys := [
            key
            for key in config
            if config[key] != its_config[key] and not key.startswith(_MAY_DIFFER)
        ]:
            raise UserError(
                f"Rank {rank} and rank 0 were started with different {', '.join(keys)}."
            )
        if its_tokens != tokens:
            raise UserError(f"Rank {rank} has other text than rank 0, or another tokenizer.")


def _shown(value: object) -> str:
    """As a config spells it."""
    return json.dumps(value) if value is None or isinstance(value, bool) else repr(value)


def _differences(old: PreTrainedConfig, new: PreTrainedConfig) -> list[str]:
    before, after = (json.loads(config.to_json_string(use_diff=False)) for config in (old, new))
    return [
        key for key, value in after.items() if not key.startswith("_") and before.get(key) != value
    ]

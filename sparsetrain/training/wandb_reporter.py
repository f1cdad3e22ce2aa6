"""A training run's W&B run: its config, its summary, text samples, and the exported model.

The metrics themselves are written by callbacks/reporter.py. Nothing here may stop a run, and
whatever asks W&B's server runs beside the training loop.
"""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from transformers import PreTrainedConfig

from sparsetrain.callbacks.reporter import MetricsRow, Reporter
from sparsetrain.callbacks.wandb_run import finish_wandb_run, wandb_logger, warn_on_failure
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus
from sparsetrain.models.activation import config_activation
from sparsetrain.models.build import count_parameters, ffn_shape, has_qk_norm
from sparsetrain.runs.export import export_model
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.validation import continue_greedily

_PROMPT_TOKENS = 32
_NEW_TOKENS = 64
_SAMPLE_COLUMNS = ["step", "prompt", "continuation", "held-out text"]
# An artifact's upload is given up if it is slower than this.
_MIN_UPLOAD_BYTES_PER_SECOND = 2e6

log = logging.getLogger(__name__)


def built_config(config: Config, architecture: PreTrainedConfig) -> dict[str, Any]:
    """Return the config's sections with the sizes of the model that was built, and its own config.

    They differ from the config's keys if a config file, a pretrained model or a tokenizer set them.
    """
    sections = dataclasses.asdict(config)
    neurons, gated = ffn_shape(architecture)
    sections["model"] |= {
        "gated": gated,
        "activation": config_activation(architecture),
        "hidden_size": architecture.hidden_size,
        "intermediate_size": neurons,
        "layers": architecture.num_hidden_layers,
        "heads": architecture.num_attention_heads,
        "kv_heads": getattr(architecture, "num_key_value_heads", None),
        "tie_embeddings": architecture.tie_word_embeddings,
        "rope_theta": getattr(architecture, "rope_parameters", {}).get("rope_theta"),
        "qk_norm": has_qk_norm(architecture),
    }
    sections["data"]["vocab_size"] = architecture.vocab_size
    return sections | {"architecture": architecture.to_diff_dict()}


class BestValidation:
    """Finds the lowest validation loss in a run's rows, and the training time up to it.

    The time comes from the rows' tokens and rates, so it adds up over any number of starts.
    """

    def __init__(self) -> None:
        self.summary: dict[str, float] = {}
        self._tokens = 0
        self._seconds = 0.0

    def add(self, row: Mapping[str, Any]) -> None:
        if rate := row.get("throughput/tokens_per_s"):
            self._seconds += (row["tokens"] - self._tokens) / rate
            self._tokens = row["tokens"]
        loss = row.get("val/loss")
        if loss is not None and loss < self.summary.get("best/val_loss", float("inf")):
            self.summary = {
                "best/val_loss": loss,
                "best/step": row["step"],
                "best/tokens": self._tokens,
                "best/training_seconds": self._seconds,
            }


class WandbReporter(Reporter):
    """A callback that owns a run's W&B run. Every rank has one, and only rank 0's is started.

    Attributes:
        logger: The logger for the Trainer, or None until `start`.
        url: The run's page, if W&B is online.
    """

    def __init__(self, config: Config, corpus: Corpus, ranks: Ranks) -> None:
        self.logger: WandbLogger | None = None
        self.url: str | None = None
        self._config = config
        self._corpus = corpus
        self._ranks = ranks
        self._folder = RunFolder(config.run.dir)
        self._run: Any = None
        self._best = BestValidation()
        self._last_upload: threading.Thread | None = None

    # Starting and finishing

    def start(self, architecture: PreTrainedConfig) -> None:
        """Start the W&B run, or continue the one that the folder's last online start had."""
        settings = self._config.wandb
        self.logger = wandb_logger(
            self._folder.path,
            project=settings.project,
            entity=settings.entity,
            name=settings.name,
            tags=settings.tags,
            group=settings.group,
            job_type=settings.job_type,
            config=built_config(self._config, architecture),
            mode=settings.mode,
            run_id=self._folder.wandb_id,
        )
        self._run = self.logger.experiment
        if self._run.settings.mode == "online":
            self.url = self._run.url
            self._folder.set_wandb_id(self._run.id)
        branch_point = self._folder.branch_point()
        for row in self._folder.iter_rows():
            # A parent's losses may be on other text, but its time counts.
            is_parents = branch_point is not None and row["step"] <= branch_point.step
            self._best.add(row | {"val/loss": None} if is_parents else row)
        self._summarize({"parameters": count_parameters(architecture)} | self._best.summary)

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Finish the W&B run after the `with` block, with an exit code that shows any failure."""
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            if self._run is not None:
                self._wait_for_uploads()
                finish_wandb_run(self._run, exit_code)

    # During training

    def _after_row(self, trainer: Trainer, row: MetricsRow) -> None:
        self._best.add(row)
        if "val/loss" not in row:
            return
        if self._run is not None:
            self._summarize(self._best.summary)
        # Under ZeRO-3 every rank must generate, and only rank 0's `wandb` keys count.
        wanted = 0 if self._run is None or self._run.disabled else self._config.wandb.samples
        if count := self._ranks.all_reduce_max(wanted):
            samples = self._generate_samples(trainer, count)
            if self._run is not None:
                log_table = partial(self._log_samples, samples, trainer.global_step)
                self._upload_in_background("the text samples", log_table)

    def _summarize(self, values: Mapping[str, float]) -> None:
        # If W&B's service is gone, logging the metrics has warned of that.
        with contextlib.suppress(Exception):
            self._run.summary.update(dict(values))

    def _generate_samples(self, trainer: Trainer, count: int) -> list[list[Any]]:
        """Return rows of `_SAMPLE_COLUMNS` for the first `count` held-out sequences."""
        held_out = self._corpus.validation
        positions = range(min(count, sum(held_out.sizes)))
        true_ids = held_out.batch(positions)["input_ids"][:, : _PROMPT_TOKENS + _NEW_TOKENS]
        prompt_length = max(min(_PROMPT_TOKENS, true_ids.shape[1] // 2), 1)
        ids = continue_greedily(trainer, true_ids, prompt_length, self._corpus.vocab_size)
        parts = (ids[:, :prompt_length], ids[:, prompt_length:], true_ids[:, prompt_length:])
        columns = [self._corpus.tokenizer.batch_decode(part.tolist()) for part in parts]
        return [[trainer.global_step, *texts] for texts in zip(*columns, strict=True)]

    def _log_samples(self, samples: list[list[Any]], step: int) -> None:
        assert self.logger is not None
        self.logger.log_table("val/samples", _SAMPLE_COLUMNS, samples, step=step)

    # After training

    def log_export(self) -> None:
        """Export the last checkpoint and log it as an artifact, if `wandb.artifact` asks for it."""
        if self._run is None or self._run.disabled or not self._config.wandb.artifact:
            return
        import wandb

        step, _ = self._folder.last_checkpoint()
        out = self._folder.path / "wandb" / f"export-step-{step}"
        with warn_on_failure("the exported model"):
            log.info(export_model(str(self._folder.path), out, None))
            artifact = wandb.Artifact(
                f"model-{self._folder.id}", "model", metadata={"step": step} | self._best.summary
            )
            # Otherwise W&B would keep two more copies in the home folder.
            artifact.add_dir(str(out), skip_cache=True, policy="immutable")
            self._run.log_artifact(artifact, aliases=["latest", f"step-{step}"])
            if self.url is not None:
                artifact.wait(60 + int(artifact.size / _MIN_UPLOAD_BYTES_PER_SECOND))

    # Uploads

    def _upload_in_background(self, what: str, upload: Callable[[], None]) -> None:
        """Call `upload` after any earlier ones. An executor's threads would delay the exit."""

        def run(earlier: threading.Thread | None) -> None:
            if earlier is not None:
                earlier.join()
            with warn_on_failure(what):
                upload()

        self._last_upload = threading.Thread(target=run, args=[self._last_upload], daemon=True)
        self._last_upload.start()

    def _wait_for_uploads(self) -> None:
        if self._last_upload is not None:
            self._last_upload.join(self._run.settings.finish_timeout or None)

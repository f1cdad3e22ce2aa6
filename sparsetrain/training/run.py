"""One rank's part in a training run, from start to end."""

import contextlib
import dataclasses
import logging
import signal
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from transformers import PreTrainedConfig

from sparsetrain.callbacks import (
    LossLogger,
    SparsityControl,
    SparsityLogger,
    ThroughputLogger,
    wandb_logger,
)
from sparsetrain.common.console import silence_console
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import SINGLE_PROCESS, Ranks
from sparsetrain.compat import torch_internals
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus
from sparsetrain.ops import cast_cache
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.checkpoints import Checkpoints
from sparsetrain.training.display import TrainingBar, describe_hardware, describe_model, summary
from sparsetrain.training.distributed.cluster import requeue, slurm_job
from sparsetrain.training.distributed.stopping import Stop
from sparsetrain.training.distributed.strategies import trainer_options
from sparsetrain.training.hardware import (
    Hardware,
    choose_hardware,
    explaining_memory_errors,
    fastest_attention,
)
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.origin import Origin
from sparsetrain.training.validation import Validation
from sparsetrain.training.zero.setup import check_zero, restoring_local_rank

_NEEDLESS_ADVICE = (
    ".*does not have many workers",  # batches are slices of a memory map
    ".*resuming from a checkpoint that ended",
    "GPU available but",
    "Since DeepSpeed handles gradient clipping",
    "The `srun` command is available",
    r"`torch\.distributed\.\w+` is deprecated",  # DeepSpeed's calls, in every step
)

log = logging.getLogger(__name__)


@restoring_local_rank()
def fit(
    module: LanguageModel,
    config: Config,
    hardware: Hardware,
    callbacks: list[Callback],
    logger: WandbLogger | None = None,
    checkpoint: Path | None = None,
) -> None:
    """The ranks must have met."""
    # Each layer is a graph of its own, so DDP overlaps its messages without cutting graphs up.
    whole_graphs = torch_internals.dynamo_options(optimize_ddp=False)
    with warnings.catch_warnings(), whole_graphs, fastest_attention(), explaining_memory_errors():
        for advice in _NEEDLESS_ADVICE:
            warnings.filterwarnings("ignore", advice)
        trainer = Trainer(
            **trainer_options(config.train, hardware),
            max_steps=config.train.steps,
            log_every_n_steps=config.run.log_every,
            default_root_dir=config.run.folder,
            logger=logger or False,
            callbacks=callbacks,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, ckpt_path=checkpoint)
        except (
            SystemExit
        ):  # Lightning's answer to Ctrl-C, and to SIGTERM where no `Stop` has taken it over
            log.warning("Stopped at once. Repeat the command to go on from the last checkpoint.")
            raise SystemExit(
                128 + (signal.SIGTERM if trainer.received_sigterm else signal.SIGINT)
            ) from None
        finally:
            cast_cache.release()  # a step may have been cut short


@contextlib.contextmanager
def _logging_to_wandb(config: Config, run_id: str) -> Iterator[WandbLogger]:
    import wandb

    settings = dataclasses.asdict(config)
    try:
        logger = wandb_logger(
            config.run.folder, **settings["wandb"], config=settings, run_id=run_id
        )
        run = logger.experiment
    except wandb.Error as error:
        raise UserError(
            f"W&B could not start: {error} Run `wandb login`, or set wandb.mode=offline."
        ) from error
    exit_code = 1
    try:
        yield logger
        exit_code = 0
    finally:
        try:
            run.finish(exit_code)
        except (
            Exception
        ):  # its service is gone, which has been said; its exit hook would only fail again
            with contextlib.suppress(Exception):
                wandb.teardown(exit_code)


def _train_in(
    folder: RunFolder,
    config: Config,
    hardware: Hardware,
    origin: Origin,
    corpus: Corpus,
    architecture: PreTrainedConfig,
) -> tuple[int, str | None]:
    """Returns the signal that stopped the run, or 0, and its address in W&B, if it is online."""
    ranks, stop = hardware.ranks, Stop(hardware.ranks)
    done, checkpoint = folder.last_checkpoint()
    if done == config.train.steps:
        log.info(
            "This run is complete. Raise train.steps to continue it, or choose another run.dir."
        )
        return 0, None
    log.info(
        "%s",
        " ".join(
            [
                f"Model: {describe_model(config, architecture, ranks.size)}.",
                *origin.remarks(architecture),
            ]
        ),
    )
    log.info(describe_hardware(hardware))
    if checkpoint:
        log.info("Continuing from step %d.", done)
    # A row's parts are gathered in this order: the clock stops first, and validation comes after the NaN check.
    callbacks: list[Callback] = [
        stop,
        ThroughputLogger(),
        Checkpoints(config, hardware, stop),
        LossLogger(),
    ]
    if config.model.ffn == "sparse":
        callbacks += [SparsityControl(config.sparsity, seed=config.run.seed), SparsityLogger()]
    callbacks += [Validation(corpus.validation, config.train, ranks), TrainingBar()]
    with contextlib.ExitStack() as stack:
        with ranks.together():
            module = LanguageModel(config, architecture, corpus.train, hardware)
            origin.load_weights(module.model, ranks)
            logger = (
                stack.enter_context(_logging_to_wandb(config, folder.id))
                if ranks.is_rank_zero
                else None
            )
        fit(module, config, hardware, callbacks, logger, checkpoint)
        run: Any = logger and logger.experiment
        url = run.url if run and run.settings.mode == "online" else None
    return stop.signal if module.global_step < config.train.steps else 0, url


def train(config: Config, ranks: Ranks = SINGLE_PROCESS) -> str:
    """Train, or continue, the run in `config.run.dir`. Returns its summary on rank 0, and nothing on the others."""
    if not ranks.is_rank_zero:
        silence_console()
    hardware, folder = choose_hardware(config.train, ranks), RunFolder(config.run.dir)
    config.train.split(ranks.size)
    check_zero(config, hardware, ranks.size)
    folder.settle(config)
    folder.check(config)
    origin = Origin(config)
    origin.architecture()  # a bad model is refused before the text is read
    corpus = origin.corpus()
    architecture = origin.architecture(corpus.vocab_size, corpus.tokenizer.eos_token_id)
    if ranks.size > 1 and not ranks.init_method.startswith("file:"):
        log.info(
            "Waiting for all %d ranks. To train alone, set train.devices=1 train.nodes=1.",
            ranks.size,
        )
    with hardware.process_group(), folder.opened(config, corpus, architecture, ranks):
        stopped, url = _train_in(folder, config, hardware, origin, corpus, architecture)
        with ranks.together():
            if stopped:
                log.warning(
                    "Saved step %d and stopped. Repeat the command to go on.",
                    folder.last_checkpoint()[0],
                )
            if stopped == signal.SIGUSR1 and ranks.is_rank_zero and (job := slurm_job()):
                requeue(job)
                log.warning("SLURM job %s is queued again.", job)
    if stopped:
        raise SystemExit(128 + stopped)
    return summary(folder, url) if ranks.is_rank_zero else ""

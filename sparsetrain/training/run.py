"""What each rank does in a training run, from checking the config to the closing summary."""

import contextlib
import functools
import logging
import signal
import warnings
from pathlib import Path

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from transformers import PreTrainedConfig

from sparsetrain.callbacks import (
    LossLogger,
    SparsityControl,
    SparsityLogger,
    ThroughputLogger,
)
from sparsetrain.callbacks.wandb_run import check_login
from sparsetrain.common.console import silence_console
from sparsetrain.common.ranks import SINGLE_PROCESS, Ranks
from sparsetrain.compat import torch_internals
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus
from sparsetrain.models.deferred_weights import DeferredWeights
from sparsetrain.ops import cast_cache
from sparsetrain.runs.branching import create_branch
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.checkpoints import CheckpointSaver
from sparsetrain.training.display import (
    TrainingProgressBar,
    describe_hardware,
    describe_model,
    slicing_notes,
    summarize_run,
)
from sparsetrain.training.distributed.cluster import requeue_slurm_job, slurm_job_id
from sparsetrain.training.distributed.stopping import (
    StopOnSignal,
    start_compiler_with_signals_blocked,
)
from sparsetrain.training.distributed.strategies import trainer_options
from sparsetrain.training.hardware import (
    Hardware,
    choose_hardware,
    fastest_attention,
    out_of_memory_advice,
)
from sparsetrain.training.inputs import RunInputs
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.validation import ValidationLogger
from sparsetrain.training.wandb_reporter import WandbReporter
from sparsetrain.training.zero.setup import (
    check_deepspeed_config,
    preserve_local_rank,
    set_deepspeed_device_type,
)

# These warnings of Lightning and torch do not apply to our runs.
_IGNORED_WARNINGS = (
    # Batches are slices of a memory map, so they need no workers.
    ".*does not have many workers",
    ".*resuming from a checkpoint that ended",
    "GPU available but",
    "Since DeepSpeed handles gradient clipping",
    "The `srun` command is available",
    # DeepSpeed makes such calls in every step.
    r"`torch\.distributed\.\w+` is deprecated",
)

log = logging.getLogger(__name__)


def choose_checked_hardware(config: Config, ranks: Ranks = SINGLE_PROCESS) -> Hardware:
    """Return the run's hardware, and refuse a batch or ZeRO settings that cannot run on it."""
    hardware = choose_hardware(config.train, ranks)
    config.train.micro_batches(ranks.size)
    if hardware.zero_stage:
        set_deepspeed_device_type(hardware.device)
    check_deepspeed_config(config, hardware, ranks.size)
    return hardware


def train(config: Config, ranks: Ranks = SINGLE_PROCESS) -> str:
    """Train the run in `config.run.dir`, or continue it from its last checkpoint.

    Returns:
        The closing summary on rank 0, and an empty string on the other ranks.

    Raises:
        SystemExit: A signal stopped the run. The exit code is 128 plus the signal's number.
    """
    if not ranks.is_rank_zero:
        silence_console()

    # Make every cheap check first, so that a mistake is refused before the text is tokenized.
    hardware = choose_checked_hardware(config, ranks)
    folder = RunFolder(config.run.dir)
    folder.resolve_revival(config)
    folder.check(config)
    inputs = RunInputs(config)
    inputs.architecture()
    # Ranks that rendezvous through a file were all started by us, so none of them can be missing.
    has_foreign_ranks = ranks.size > 1 and not ranks.init_method.startswith("file:")
    # Foreign ranks would wait for a rank 0 that failed here. They all stop when W&B starts.
    if ranks.is_rank_zero and not has_foreign_ranks:
        check_login(config.wandb.mode)

    corpus = inputs.corpus()
    architecture = inputs.architecture(corpus.vocab_size, corpus.tokenizer.eos_token_id)

    if has_foreign_ranks:
        log.info(
            "Waiting for all %d ranks. To train alone, set train.devices=1 train.nodes=1.",
            ranks.size,
        )
    on_create = functools.partial(create_branch, config, corpus)
    wandb = WandbReporter(config, corpus, ranks)
    with contextlib.ExitStack() as wandb_run:
        wandb_run.enter_context(wandb.finishing())
        with (
            hardware.process_group(),
            folder.open_for_training(config, corpus, architecture, ranks, on_create),
        ):
            stop_signal = _train_remaining_steps(
                folder, config, hardware, inputs, corpus, architecture, wandb
            )
            with ranks.fail_together():
                if stop_signal:
                    step, _ = folder.last_checkpoint()
                    log.warning("Saved step %d and stopped. Repeat the command to continue.", step)
                    wandb_run.close()  # A requeue ends W&B's service too.
                    _requeue_at_time_limit(stop_signal, ranks)
        if stop_signal:
            raise SystemExit(128 + stop_signal)
        # The other ranks are free by now, so a long upload cannot time their collectives out.
        wandb.log_export()
    return summarize_run(folder, wandb.url) if ranks.is_rank_zero else ""


def _train_remaining_steps(
    folder: RunFolder,
    config: Config,
    hardware: Hardware,
    inputs: RunInputs,
    corpus: Corpus,
    architecture: PreTrainedConfig,
    wandb: WandbReporter,
) -> int:
    """Build the model and the callbacks, and train from the last checkpoint in `folder`, if any.

    Returns:
        The signal that stopped the run before its last step, or 0.
    """
    ranks = hardware.ranks
    saved_step, checkpoint = folder.last_checkpoint()
    if saved_step == config.train.steps:
        log.info(
            "This run is complete. Raise train.steps to continue it, or choose another run.dir."
        )
        return 0

    model_line = f"Model: {describe_model(config, architecture, ranks.size)}."
    log.info("%s", " ".join([model_line, *inputs.model_notes(architecture)]))
    log.info(describe_hardware(hardware))
    if hardware.device.type == "cuda":
        for note in slicing_notes(config):
            log.info(note)
    if checkpoint:
        log.info("Continuing from step %d.", saved_step)
    if branch_point := folder.branch_point():
        corpus.train.shifts = branch_point.shifts

    if hardware.compile:
        start_compiler_with_signals_blocked()
    stop = StopOnSignal(ranks)
    callbacks = _build_callbacks(config, hardware, inputs, corpus, stop, wandb)
    with ranks.fail_together():
        deferred = DeferredWeights(hardware.device) if hardware.zero_stage == 3 else None
        module = LanguageModel(config, architecture, corpus.train, hardware, deferred)
        inputs.load_pretrained_weights(module.load_weights, ranks)
        if ranks.is_rank_zero:
            wandb.start(architecture)
    fit(module, config, hardware, callbacks, wandb.logger, checkpoint)
    return stop.signal if module.global_step < config.train.steps else 0


def _build_callbacks(
    config: Config,
    hardware: Hardware,
    inputs: RunInputs,
    corpus: Corpus,
    stop: StopOnSignal,
    wandb: WandbReporter,
) -> list[Callback]:
    """Return a run's callbacks, in the order in which they add their metrics to a logged step.

    The order matters. The throughput clock must stop before anything slow happens, and the saver's
    check for NaN must come before validation.
    """
    callbacks: list[Callback] = [
        stop,
        ThroughputLogger(),
        CheckpointSaver(config, hardware, stop),
        LossLogger(),
    ]
    if config.model.ffn == "sparse":
        control = SparsityControl(config.sparsity, seed=config.run.seed)
        control._initial_coefficient = inputs.pretrained_coefficient()
        callbacks.append(control)
        callbacks.append(SparsityLogger())
    callbacks.append(ValidationLogger(corpus.validation, config.train, hardware.ranks))
    callbacks.append(wandb)
    callbacks.append(TrainingProgressBar())
    return callbacks


@preserve_local_rank()
def fit(
    module: LanguageModel,
    config: Config,
    hardware: Hardware,
    callbacks: list[Callback],
    logger: WandbLogger | None = None,
    checkpoint: Path | None = None,
) -> None:
    """Run Lightning's training loop up to `train.steps`, inside `hardware.process_group()`.

    Args:
        module: The model to train.
        config: The run's config.
        hardware: The device, the precision and the strategy.
        callbacks: All callbacks. Lightning's own checkpointing and progress bar are off.
        logger: The W&B logger, if there is one.
        checkpoint: The checkpoint to resume from, if there is one.
    """
    # Each layer is compiled by itself, so DDP overlaps its all-reduces without splitting graphs.
    whole_graphs = torch_internals.dynamo_options(optimize_ddp=False)
    with warnings.catch_warnings(), whole_graphs, fastest_attention(), out_of_memory_advice():
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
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
        except SystemExit:
            # Lightning exits on a KeyboardInterrupt, and on SIGTERM if no `StopOnSignal` took it.
            log.warning(
                "Stopped without saving. Repeat the command to continue from the last checkpoint."
            )
            stop_signal = signal.SIGTERM if trainer.received_sigterm else signal.SIGINT
            raise SystemExit(128 + stop_signal) from None
        finally:
            # A step that was cut short would leave its cached casts behind.
            cast_cache.stop_caching()


def _requeue_at_time_limit(stop_signal: int, ranks: Ranks) -> None:
    """Requeue a stopped run's job, if it was SLURM's time limit that stopped it."""
    job_id = slurm_job_id()
    if stop_signal == signal.SIGUSR1 and ranks.is_rank_zero and job_id:
        requeue_slurm_job(job_id)
        log.warning("SLURM job %s is queued again.", job_id)

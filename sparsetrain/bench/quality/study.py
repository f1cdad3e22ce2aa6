"""Plan the runs of a study, train those that have no result yet, and report on all results."""

import dataclasses
import gc
import hashlib
import itertools
import logging
import math
import multiprocessing
import re
import shlex
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerFast

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.bench.quality.comparison import ArmComparison
from sparsetrain.bench.quality.results import (
    RunIdentity,
    RunResult,
    check_comparable,
    read_results,
)
from sparsetrain.common.console import configure_logging, silence_console
from sparsetrain.common.devices import device_name
from sparsetrain.common.errors import UserError, require, suggest
from sparsetrain.common.files import require_writable, user_path
from sparsetrain.config.load import flatten, load_config
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import TextStream
from sparsetrain.inference.evaluate import evaluate, loss_to_perplexity
from sparsetrain.nn.settings import SparsitySettings
from sparsetrain.runs.folder import RunFolder, describe_changes
from sparsetrain.runs.opening import open_model, open_tokenizer
from sparsetrain.training.distributed.launch import exit_with_parent
from sparsetrain.training.divergence import DivergenceError
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.inputs import RunInputs
from sparsetrain.training.run import choose_checked_hardware, train

_PLOT = "quality.png"
_ARM_NAME = re.compile(r"[a-z0-9][a-z0-9_.]{0,39}")
_WIDTH_MULTIPLE = 64  # A dense arm's width is rounded to this, so that its GEMMs stay fast.
# The prefixes of the config keys that are not among an arm's settings: they cannot change a run's
# result, or they are recorded in another way.
_NOT_SETTINGS = (
    "run.",
    "wandb.",
    "data.path",
    "data.tokenizer",
    "data.cache_dir",
    "train.steps",
    "train.accelerator",
    "train.devices",
    "train.nodes",
    "train.validate_every",
    "optim.lr",
)

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class StudyOptions:
    """The options of `sparsetrain bench quality`. An empty list means the config's own value."""

    out: Path
    arms: list[str]
    tokens: list[str]
    rates: list[float]
    seeds: list[int]
    eval_data: list[str]
    narrow_share: float
    jobs: int
    report_only: bool


class _PlannedRun(NamedTuple):
    identity: RunIdentity
    config: Config


def bench_quality(source: str, overrides: Sequence[str], options: StudyOptions) -> BenchmarkReport:
    """Train each arm at each budget, rate and seed, and compare all results in `options.out`."""
    options = dataclasses.replace(options, out=user_path(options.out))
    require_writable(options.out, options.out)
    if not options.report_only:
        finished = read_results(options.out)
        planned = _plan(source, overrides, options)
        check_comparable([*finished, *(run.identity for run in planned)])
        names = {result.name for result in finished}
        unfinished = [run for run in planned if run.identity.name not in names]
        for run in unfinished:
            _check_started_run(run)
        _train_all(unfinished, options)

    results = read_results(options.out)
    if not results:
        raise UserError(f"{options.out} holds no result of a study.")
    check_comparable(list(results))
    comparison = ArmComparison(results)
    comparison.plot(options.out / _PLOT)
    columns, rows = comparison.table()
    setup = {
        "device": " and ".join(sorted({result.device for result in results})),
        "loss_on": [*results[0].texts, "validation"][1],
        "plot": str(options.out / _PLOT),
    }
    return BenchmarkReport(None, setup, columns, rows, comparison.speedups(), failure=None)


# Planning


def _plan(source: str, overrides: Sequence[str], options: StudyOptions) -> list[_PlannedRun]:
    """Return every run that the options ask for. All configs are checked before text is read."""
    budgets = [_parse_tokens(text) for text in options.tokens]
    if not 0 < options.narrow_share < 1:
        raise UserError(f"--narrow must lie between 0 and 1, not {options.narrow_share:g}.")
    built_in = _built_in_arms(load_config(source, overrides), options.narrow_share)
    arms = [_parse_arm(text, built_in) for text in options.arms] or list(built_in.items())
    if len(dict(arms)) < len(arms):
        raise UserError("--arm names an arm twice.")

    runs = {}
    for name, arm_overrides in arms:
        arm = load_config(source, [*overrides, *arm_overrides])
        _check_arm(arm)
        step_tokens = arm.train.batch_size * arm.data.seq_len
        for tokens, lr, seed in itertools.product(
            budgets or [arm.train.steps * step_tokens],
            options.rates or [arm.optim.lr],
            options.seeds or [arm.run.seed],
        ):
            if tokens < step_tokens:
                raise UserError(f"--tokens {tokens:,} is less than one step of {step_tokens:,}.")
            steps = round(tokens / step_tokens)
            keys = [f"train.steps={steps}", f"optim.lr={lr}", f"run.seed={seed}"]
            config = load_config(source, [*overrides, *arm_overrides, *keys])
            identity = RunIdentity(
                arm=name, tokens=tokens, lr=lr, seed=seed, settings=_settings(config), texts={}
            )
            # A run that began on a shared device must not be continued, and timed, on a free one.
            folder = "runs" if options.jobs == 1 else "untimed-runs"
            config.run.dir = str(options.out / folder / identity.name)
            config.wandb.name = identity.name
            runs[identity.name] = _PlannedRun(identity, config)

    streams = _eval_streams(options)
    for run in runs.values():
        corpus = RunInputs(run.config).corpus()
        run.identity.texts["training"] = corpus.fingerprint
        for name, stream in streams.items():
            run.identity.texts[name] = _digest(stream, corpus.tokenizer)
    return list(runs.values())


def _check_arm(config: Config) -> None:
    """Raise now what the trainer would raise only after the earlier arms had been trained."""
    settings = config.train
    one_device = "1 in a study, which times each run on one device"
    require(
        settings,
        "train",
        devices=(settings.devices in (None, 1), one_device),
        nodes=(settings.nodes in (None, 1), one_device),
    )
    whole_runs = "null in a study, which compares whole runs"
    require(config.run, "run", branch_from=(config.run.branch_from is None, whole_runs))
    choose_checked_hardware(config)
    RunInputs(config).architecture()


def _check_started_run(run: _PlannedRun) -> None:
    """Refuse to continue a run that began with other settings or on other text.

    The trainer lets keys such as `train.precision` change, but the result would then name settings
    that the run did not have.
    """
    folder = RunFolder(run.config.run.dir)
    if not folder.has_started():
        return
    folder.resolve_revival(run.config)
    changes = [
        change
        for key, change in describe_changes(folder.config(), run.config).items()
        if not key.startswith(_NOT_SETTINGS)
    ]
    if (folder.metadata() or {})["tokens"] != run.identity.texts["training"]:
        changes.append("it read other text")
    if changes:
        raise UserError(
            f"{folder.path} holds another run: {'; '.join(changes)}. Delete that folder, or choose "
            "another --out."
        )


def _built_in_arms(config: Config, narrow_share: float) -> dict[str, list[str]]:
    """Return the overrides that turn the config, which is the `sparse` arm, into each other arm."""
    model = config.model
    require(
        model,
        "model",
        ffn=(model.ffn == "sparse", "sparse in a study, whose dense arms are derived from it"),
        config=(model.config is None, "null in a study, whose arms set the FFN's width"),
        pretrained=(model.pretrained is None, "null in a study, whose runs start from scratch"),
    )
    # The other arms are gated, and start from as many FFN weights as the config has.
    width = (
        model.intermediate_size if model.gated else _round_width(model.intermediate_size * 2 / 3)
    )
    gated = ["model.activation=relu", "model.gated=true", f"model.intermediate_size={width}"]
    dense = [*gated, "model.ffn=silu"]
    plain_sparsity = dataclasses.replace(
        SparsitySettings(),
        path=config.sparsity.path,
        dead_after_tokens=config.sparsity.dead_after_tokens,
        revive=True,
    )
    plain_keys = [
        f"sparsity.{key}={'null' if value is None else value}"
        for key, value in dataclasses.asdict(plain_sparsity).items()
    ]
    return {
        "dense": dense,
        "narrow": [*dense, f"model.intermediate_size={_round_width(width * narrow_share)}"],
        "adamw": [*gated, *plain_keys, "model.qk_norm=false", "optim.name=adamw"],
        "sparse": [],
    }


def _round_width(neurons: float) -> int:
    return max(round(neurons / _WIDTH_MULTIPLE), 1) * _WIDTH_MULTIPLE


def _parse_arm(text: str, built_in: dict[str, list[str]]) -> tuple[str, list[str]]:
    """Turn `NAME key=value...` into the arm's name and all of its overrides."""
    try:
        name, *overrides = shlex.split(text) or [""]
    except ValueError as error:
        raise UserError(f"Cannot read --arm {text!r}: {error}.") from error
    if not _ARM_NAME.fullmatch(name):
        raise UserError(
            f"--arm must begin with a name of up to 40 lower-case letters, digits, '_' and '.', "
            f"not {name!r}."
        )
    if name not in built_in and not overrides:
        raise UserError(
            f"There is no arm {name}. {suggest(name, built_in)} A new arm needs keys of its own, "
            f'as in --arm "{name} sparsity.target=60".'
        )
    return name, [*built_in.get(name, []), *overrides]


def _parse_tokens(text: str) -> int:
    """Read a budget such as 125M, 1.5B or 2e8."""
    try:
        tokens = float(text.upper().replace("K", "e3").replace("M", "e6").replace("B", "e9"))
    except ValueError:
        tokens = math.nan
    if not 1 <= tokens < 1e18:
        raise UserError(f"--tokens takes a number such as 500k, 125M or 1.5B, not {text!r}.")
    return round(tokens)


def _settings(config: Config) -> dict[str, Any]:
    """Return `RunIdentity.settings`. Without defaults, a new config key outdates no result."""
    ignored = _NOT_SETTINGS if config.model.ffn == "sparse" else (*_NOT_SETTINGS, "sparsity.")
    defaults = flatten(Config())
    return {
        key: value
        for key, value in flatten(config).items()
        if value != defaults[key] and not key.startswith(ignored)
    }


def _eval_streams(options: StudyOptions) -> dict[str, TextStream]:
    """Return the texts by the last part of their path, which stays the same on another machine."""
    streams: dict[str, TextStream] = {}
    for path in options.eval_data:
        name = Path(path).name
        if name in (*streams, "training"):
            raise UserError(f"--eval-data {path}: the study already has a text named {name}.")
        streams[name] = TextStream(path)
    return streams


def _digest(stream: TextStream, tokenizer: PreTrainedTokenizerFast) -> str:
    return hashlib.sha256(stream.tokens(tokenizer).tobytes()).hexdigest()


# Training


def _train_all(runs: list[_PlannedRun], options: StudyOptions) -> None:
    if options.jobs == 1:
        for number, run in enumerate(runs, 1):
            log.info("Run %d of %d: %s.", number, len(runs), run.identity.name)
            _train_one(run, options)
        return
    try:
        for number, name in enumerate(_train_at_once(runs, options), 1):
            log.info("Run %d of %d has ended: %s.", number, len(runs), name)
    except BrokenExecutor as error:
        raise UserError(
            "A run's process was killed, perhaps for lack of memory. Repeat the command to "
            "continue, with fewer --jobs if it happens again."
        ) from error


def _train_at_once(runs: list[_PlannedRun], options: StudyOptions) -> Iterator[str]:
    """Train `options.jobs` runs at a time, and yield the name of each as it ends.

    A run is submitted only once a process is free. The pool cannot cancel what it has queued, and
    would train that to its end after Ctrl-C or an error.
    """
    waiting = iter(runs)
    running: set[Future[str]] = set()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, _start_worker) as pool:
        while True:
            for run in itertools.islice(waiting, options.jobs - len(running)):
                running.add(pool.submit(_train_one, run, options))
            if not running:
                return
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in ended)


def _start_worker() -> None:
    """Set up a process of the pool. It shows warnings, but no progress bar or routine message."""
    exit_with_parent()
    configure_logging()
    silence_console()
    logger = logging.getLogger("sparsetrain")
    logger.setLevel(logging.WARNING)
    logger.handlers = [logging.StreamHandler()]


def _train_one(run: _PlannedRun, options: StudyOptions) -> str:
    """Train or continue one run, score it, write its result, and return its name."""
    config = run.config
    device = choose_hardware(config.train).device
    result = RunResult(**dataclasses.asdict(run.identity), device=device_name(device))
    # Otherwise the graphs of earlier arms would count toward the limit on recompilations.
    torch.compiler.reset()
    try:
        train(config)
        rows = RunFolder(config.run.dir).rows()
        _check_last_loss(rows[-1]["val/loss"])
    except DivergenceError as error:
        log.warning("%s: %s", result.name, error)
    else:
        result.record_metrics(rows, timed=options.jobs == 1)
        result.losses = _last_losses(config, device, options) or {
            "validation": rows[-1]["val/loss"]
        }
    result.write(options.out)
    gc.collect()  # A Trainer has reference cycles, which hold the model's memory on the device.
    return result.name


def _check_last_loss(loss: float | None) -> None:
    """Raise `DivergenceError` if the last validation loss is too large for scoring the model.

    The metrics hold None for a loss that is not finite.
    """
    loss = math.nan if loss is None else loss
    try:
        loss_to_perplexity(loss)
    except UserError as error:
        raise DivergenceError(f"The run has diverged: its validation loss is {loss:g}.") from error


def _last_losses(config: Config, device: torch.device, options: StudyOptions) -> dict[str, float]:
    """Score the finished run, as a stock fp32 model, on each text of `--eval-data`."""
    if not options.eval_data:
        return {}
    model = open_model(config.run.dir, device)
    tokenizer = open_tokenizer(config.run.dir)
    return {
        name: evaluate(model, tokenizer, stream, seq_len=config.data.seq_len).loss
        for name, stream in _eval_streams(options).items()
    }

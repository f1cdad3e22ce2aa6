"""The commands `hessians`, `quantize`, `prune` and `thresholds`.

Each opens its inputs, calls the function of `sparsetrain.compress` that does the work, and prints
the result. Whatever needs torch is imported only when a command runs, so `--help` stays fast.
"""

import contextlib
import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparsetrain import compress
from sparsetrain.cli.options import (
    DATA_HELP,
    AsJson,
    Data,
    Device,
    KeepSpecialTokens,
    Model,
    Precision,
    SeqLen,
    TextField,
    not_empty,
)
from sparsetrain.common.console import announce_loading, print_table, silence_console
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.garbage import pause_garbage_collection
from sparsetrain.common.run_files import is_trained_model
from sparsetrain.compress.keywords import flags_in_errors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from sparsetrain.compress.reports import PruningReport, QuantizationReport, ThresholdReport
    from sparsetrain.data.corpus import TextStream
    from sparsetrain.models.streamed import ModelSource

_DAMPING_HELP = "The fraction of a Hessian's mean diagonal to add to it. It rises where it must."
_GROUP_SIZE_HELP = (
    "How many inputs share a scale, or 0 for whole rows. "
    "[default: 128, or the next smaller size that fits every layer]"
)
_BATCH_SIZE_HELP = (
    "How many sequences pass through a block at once. "
    "[default: 16384 tokens' worth on a GPU, 2048 on a CPU]"
)
_MATCH_ORIGINAL_HELP = (
    "Aim each layer at the original model's outputs, so that it corrects the layers before it. "
    "[default: on for GPTQ and SparseGPT, except with --hessians]"
)
_SKIP_HELP = "Leave out the layers whose names end in this pattern, which may hold *. Repeatable."
_EVAL_DATA_HELP = "The text to measure perplexity on. [default: the rest of --data]"
_PRUNE_DATA_HELP = f"{DATA_HELP} Magnitude pruning only measures perplexity on it."

NewFolder = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")]
HessiansFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Use these stored Hessians in place of calibration."),
]
MatchOriginal = Annotated[bool | None, typer.Option(help=_MATCH_ORIGINAL_HELP)]
Skip = Annotated[list[str] | None, typer.Option(help=_SKIP_HELP)]
Samples = Annotated[int, typer.Option(min=1, help="How many sequences to calibrate on.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help=_BATCH_SIZE_HELP)]
EvalData = Annotated[
    str | None, typer.Option(metavar="PATH", help=_EVAL_DATA_HELP, callback=not_empty)
]
EvalSamples = Annotated[int, typer.Option(min=0, help="How many held-out sequences to score.")]
Wandb = Annotated[bool, typer.Option("--wandb", help="Log the report to W&B.")]
WandbProject = Annotated[
    str, typer.Option(envvar="WANDB_PROJECT", help="The project that --wandb logs to.")
]

# For each field of a layer's report, its heading and its format in the table.
_QUANTIZATION_COLUMNS = {
    "name": ("layer", "{}"),
    "error": ("output error", "{:.2%}"),
    "rounding_error": ("by rounding", "{:.2%}"),
    "damping": ("damping", "{}"),
    "silent_inputs": ("silent inputs", "{}"),
}
_SPARSITY_COLUMNS = {
    "name": ("layer", "{}"),
    "method": ("method", "{}"),
    "zeros": ("zeros", "{:,}"),
    "sparsity": ("sparsity", "{:.2%}"),
    "error": ("output error", "{:.2%}"),
    "damping": ("damping", "{:g}"),
    "threshold": ("threshold", "{:.4g}"),
    "input_sparsity": ("zero inputs", "{:.2%}"),
}


def hessians(
    source: Model,
    data: Data,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A new folder, or one that this command began.")
    ],
    samples: Samples = 128,
    seq_len: SeqLen = None,
    layers: Annotated[
        str | None,
        typer.Option(help="Compute only these transformer blocks, counted from 0, as in 0-3,7."),
    ] = None,
    batch_size: BatchSize = None,
    text_field: TextField = "text",
    keep_special_tokens: KeepSpecialTokens = False,
    device: Device = "auto",
    dtype: Precision = "auto",
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON in place of a sentence.")
    ] = False,
) -> None:
    """Store each layer's Hessian XᵀX, for quantize or prune."""
    blocks = _parse_block_numbers(layers)
    with _open_inputs(source, data, None, text_field, keep_special_tokens) as inputs:
        assert inputs.data is not None
        stored = compress.compute_hessians(
            inputs.model,
            inputs.data,
            out,
            samples=samples,
            seq_len=seq_len,
            layers=blocks,
            batch_size=batch_size,
            tokenizer=inputs.tokenizer,
            device=device,
            dtype=dtype,
        )
    if not inputs.is_rank_zero or stored is None:
        return
    if as_json:
        origin = dataclasses.asdict(stored.origin)
        summary = {"folder": str(stored.folder), **origin, "layers": list(stored)}
        print(json.dumps(summary, indent=2))
    else:
        print(stored)


def quantize(
    context: typer.Context,
    source: Model,
    out: NewFolder,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help=DATA_HELP, callback=not_empty)
    ] = None,
    hessians: HessiansFolder = None,
    bits: Annotated[int, typer.Option(help="Bits for each weight: 3, 4 or 8.")] = 4,
    group_size: Annotated[int | None, typer.Option(help=_GROUP_SIZE_HELP)] = None,
    symmetric: Annotated[
        bool, typer.Option("--symmetric/--asymmetric", help="Quantize without or with zero points.")
    ] = True,
    act_order: Annotated[
        bool, typer.Option(help="Round the inputs with the largest activations first.")
    ] = True,
    damping: Annotated[float, typer.Option(help=_DAMPING_HELP)] = 0.01,
    allow_rounding: Annotated[
        bool, typer.Option("--allow-rounding", help="Round to nearest where GPTQ cannot work.")
    ] = False,
    match_original: MatchOriginal = None,
    skip: Skip = None,
    samples: Samples = 128,
    seq_len: SeqLen = None,
    eval_data: EvalData = None,
    eval_samples: EvalSamples = 16,
    batch_size: BatchSize = None,
    text_field: TextField = "text",
    keep_special_tokens: KeepSpecialTokens = False,
    device: Device = "auto",
    dtype: Precision = "auto",
    wandb: Wandb = False,
    wandb_project: WandbProject = "sparsetrain",
    as_json: AsJson = False,
) -> None:
    """Quantize a model's weights to 3, 4 or 8 bits with GPTQ."""
    with _open_inputs(source, data, eval_data, text_field, keep_special_tokens) as inputs:
        wandb_run = _start_wandb(context, inputs, wandb_project, out) if wandb else None
        report = compress.quantize(
            inputs.model,
            inputs.data,
            out,
            hessians=hessians,
            bits=bits,
            group_size=group_size,
            symmetric=symmetric,
            act_order=act_order,
            damping=damping,
            allow_rounding=allow_rounding,
            match_original=match_original,
            skip=skip or (),
            samples=samples,
            seq_len=seq_len,
            eval_data=inputs.eval_data,
            eval_samples=eval_samples,
            batch_size=batch_size,
            tokenizer=inputs.tokenizer,
            device=device,
            dtype=dtype,
        )
    if inputs.is_rank_zero:
        _show_report(report, _print_quantization_table, out, as_json, wandb_run)


def prune(
    context: typer.Context,
    source: Model,
    out: NewFolder,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help=_PRUNE_DATA_HELP, callback=not_empty)
    ] = None,
    hessians: HessiansFolder = None,
    method: Annotated[str, typer.Option(help="magnitude, wanda, ria or sparsegpt.")] = "sparsegpt",
    sparsity: Annotated[
        str, typer.Option(help="The fraction of each layer's weights to zero, or 2:4.")
    ] = "0.5",
    activation_sparsity: Annotated[
        float | None,
        typer.Option(
            help="Also calibrate thresholds that zero this fraction of each layer's inputs."
        ),
    ] = None,
    damping: Annotated[float, typer.Option(help=f"Only for sparsegpt. {_DAMPING_HELP}")] = 0.01,
    allow_magnitude: Annotated[
        bool,
        typer.Option("--allow-magnitude", help="Prune by magnitude where the method cannot work."),
    ] = False,
    match_original: MatchOriginal = None,
    skip: Skip = None,
    samples: Samples = 128,
    seq_len: SeqLen = None,
    eval_data: EvalData = None,
    eval_samples: EvalSamples = 16,
    batch_size: BatchSize = None,
    text_field: TextField = "text",
    keep_special_tokens: KeepSpecialTokens = False,
    device: Device = "auto",
    dtype: Precision = "auto",
    wandb: Wandb = False,
    wandb_project: WandbProject = "sparsetrain",
    as_json: AsJson = False,
) -> None:
    """Set a fraction of a model's weights to zero."""
    with _open_inputs(source, data, eval_data, text_field, keep_special_tokens) as inputs:
        wandb_run = _start_wandb(context, inputs, wandb_project, out) if wandb else None
        report = compress.prune(
            inputs.model,
            inputs.data,
            out,
            method=method,
            sparsity=sparsity,
            activation_sparsity=activation_sparsity,
            hessians=hessians,
            damping=damping,
            allow_magnitude=allow_magnitude,
            match_original=match_original,
            skip=skip or (),
            samples=samples,
            seq_len=seq_len,
            eval_data=inputs.eval_data,
            eval_samples=eval_samples,
            batch_size=batch_size,
            tokenizer=inputs.tokenizer,
            device=device,
            dtype=dtype,
        )
    if inputs.is_rank_zero:
        _show_report(report, _print_sparsity_table, out, as_json, wandb_run)


def thresholds(
    context: typer.Context,
    source: Model,
    data: Data,
    out: NewFolder,
    activation_sparsity: Annotated[
        float, typer.Option(help="The fraction of each layer's inputs to zero.")
    ] = 0.5,
    skip: Skip = None,
    samples: Samples = 128,
    seq_len: SeqLen = None,
    eval_data: EvalData = None,
    eval_samples: EvalSamples = 16,
    batch_size: BatchSize = None,
    text_field: TextField = "text",
    keep_special_tokens: KeepSpecialTokens = False,
    device: Device = "auto",
    dtype: Precision = "auto",
    wandb: Wandb = False,
    wandb_project: WandbProject = "sparsetrain",
    as_json: AsJson = False,
) -> None:
    """Calibrate thresholds under which activations count as zero."""
    with _open_inputs(source, data, eval_data, text_field, keep_special_tokens) as inputs:
        assert inputs.data is not None
        wandb_run = _start_wandb(context, inputs, wandb_project, out) if wandb else None
        report = compress.calibrate_thresholds(
            inputs.model,
            inputs.data,
            out,
            activation_sparsity=activation_sparsity,
            skip=skip or (),
            samples=samples,
            seq_len=seq_len,
            eval_data=inputs.eval_data,
            eval_samples=eval_samples,
            batch_size=batch_size,
            tokenizer=inputs.tokenizer,
            device=device,
            dtype=dtype,
        )
    if inputs.is_rank_zero:
        _show_report(report, _print_sparsity_table, out, as_json, wandb_run)


def _parse_block_numbers(text: str | None) -> Iterable[int] | None:
    """Parse `--layers`. The numbers come lazily, so that a huge range is refused at no cost."""
    if text is None:
        return None
    ranges = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", item, re.ASCII)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not numbers:
            raise UserError(f"--layers takes block numbers from 0, as in 0-3,7, not {text!r}.")
        ranges.append(numbers)
    return itertools.chain(*ranges)


@dataclasses.dataclass(frozen=True)
class _CompressionInputs:
    """The model and the texts that a command names, in the form that `compress` takes."""

    model: "ModelSource"
    tokenizer: "PreTrainedTokenizerFast | None"
    data: "TextStream | None"
    eval_data: "TextStream | None"
    is_rank_zero: bool
    """Under torchrun, only rank 0 prints and logs."""


@contextlib.contextmanager
def _open_inputs(
    source: str, data: str | None, eval_data: str | None, text_field: str, keep_special_tokens: bool
) -> Iterator[_CompressionInputs]:
    """Open a command's inputs, and send whatever is printed inside the context to stderr.

    Some libraries print as they load, and stdout must hold only the command's result.
    """
    announce_loading()
    with contextlib.redirect_stdout(sys.stderr), flags_in_errors():
        with pause_garbage_collection():
            from sparsetrain.common.ranks import launched_ranks
            from sparsetrain.data.corpus import TextStream

        text = None if data is None else TextStream(data, text_field, keep_special_tokens)
        eval_text = (
            None if eval_data is None else TextStream(eval_data, text_field, keep_special_tokens)
        )
        is_rank_zero = launched_ranks().is_rank_zero
        if not is_rank_zero:
            silence_console()
        model, tokenizer = _open_source(source)
        yield _CompressionInputs(model, tokenizer, text, eval_text, is_rank_zero)


def _open_source(source: str) -> "tuple[ModelSource, PreTrainedTokenizerFast | None]":
    """Load one of our runs with its tokenizer. `compress` streams any other model by its name."""
    if not is_trained_model(user_path(source)):
        return source, None
    from sparsetrain.runs.opening import open_model, open_tokenizer

    model = open_model(source)
    model.name_or_path = source  # Messages and stored Hessians name the model by this.
    return model, open_tokenizer(source)


def _start_wandb(
    context: typer.Context, inputs: _CompressionInputs, project: str, out: Path
) -> Any:
    """Return a W&B run that records the command's options, or None on any rank but 0.

    It starts before the work does, so that a warning of W&B comes early.
    """
    if not inputs.is_rank_zero:
        return None
    from sparsetrain.callbacks import wandb_logger
    from sparsetrain.models.files import as_user_error

    folder = user_path(out).resolve()
    with as_user_error("Cannot start W&B"):
        logger = wandb_logger(
            folder.parent, project=project, name=folder.name, config=dict(context.params)
        )
        return logger.experiment


def _print_quantization_table(layers: list[dict[str, Any]]) -> None:
    rows = []
    for layer in layers:
        damping = "rounded" if layer["damping"] is None else f"{layer['damping']:g}"
        rows.append(layer | {"damping": damping})
    print_table(_QUANTIZATION_COLUMNS, rows)


def _print_sparsity_table(layers: list[dict[str, Any]]) -> None:
    """Print pruned or thresholded layers, without the columns that no layer has a value for."""
    columns = {
        key: column
        for key, column in _SPARSITY_COLUMNS.items()
        if any(layer.get(key) is not None for layer in layers)
    }
    print_table(columns, layers)


def _show_report(
    report: "QuantizationReport | PruningReport | ThresholdReport",
    print_layers: Callable[[list[dict[str, Any]]], None],
    out: Path,
    as_json: bool,
    wandb_run: Any,
) -> None:
    """Print `report` as JSON or as a table, and log it to `wandb_run` unless that is None."""
    fields = dataclasses.asdict(report)
    if as_json:
        print(json.dumps(fields, indent=2))
    else:
        print_layers(fields["layers"])
        print(f"{report}\nWrote {out}.")

    if wandb_run is not None:
        from sparsetrain.callbacks.wandb_run import finish_wandb_run, warn_on_failure

        with contextlib.redirect_stdout(sys.stderr), warn_on_failure("the report"):
            for layer in fields["layers"]:
                wandb_run.log({f"layer/{key}": value for key, value in layer.items()})
            wandb_run.log({key: value for key, value in fields.items() if key != "layers"})
            finish_wandb_run(wandb_run)

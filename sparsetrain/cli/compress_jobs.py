"""What the compression commands share: opening the model, calling the job, and showing its report."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparsetrain.common.console import announce_loading, silence_console
from sparsetrain.common.files import user_path
from sparsetrain.common.run_files import is_trained_model

_QUANTIZED_COLUMNS = {
    "name": ("layer", "{}"),
    "error": ("output error", "{:.2%}"),
    "rounding_error": ("by rounding", "{:.2%}"),
    "damping": ("damping", "{}"),
    "silent_inputs": ("silent inputs", "{}"),
}
_SPARSE_COLUMNS = {
    "name": ("layer", "{}"),
    "method": ("method", "{}"),
    "zeros": ("zeros", "{:,}"),
    "sparsity": ("sparsity", "{:.2%}"),
    "error": ("output error", "{:.2%}"),
    "damping": ("damping", "{:g}"),
    "threshold": ("threshold", "{:.4g}"),
    "input_sparsity": ("zero inputs", "{:.2%}"),
}


def open_source(source: str) -> tuple[dict[str, Any], bool]:
    """The arguments that name a model, and whether this rank is the one that speaks."""
    from sparsetrain.common.ranks import launched_ranks

    if not (first := launched_ranks().is_rank_zero):
        silence_console()
    if not is_trained_model(user_path(source)):
        return {"model": source}, first
    from sparsetrain.runs.opening import open_model, open_tokenizer

    model = open_model(source)
    model.name_or_path = source
    return {"model": model, "tokenizer": open_tokenizer(source)}, first


def _start_wandb(project: str, out: Path, config: dict[str, Any]) -> Any:
    from sparsetrain.callbacks import wandb_logger
    from sparsetrain.models.failures import explaining

    with explaining("Cannot start W&B"):
        return wandb_logger(out.parent, project=project, name=out.name, config=config).experiment


def _log_to_wandb(run: Any, values: dict[str, Any]) -> None:
    for layer in values["layers"]:
        run.log({f"layer/{key}": value for key, value in layer.items()})
    run.log({key: value for key, value in values.items() if key != "layers"})
    run.finish()


def print_quantized(layers: list[dict[str, Any]]) -> None:
    from sparsetrain.common.console import print_table

    rows = [
        row | {"damping": "rounded" if row["damping"] is None else f"{row['damping']:g}"}
        for row in layers
    ]
    print_table(_QUANTIZED_COLUMNS, rows)


def print_sparse(layers: list[dict[str, Any]]) -> None:
    from sparsetrain.common.console import print_table

    filled = {
        key: column
        for key, column in _SPARSE_COLUMNS.items()
        if any(row.get(key) is not None for row in layers)
    }
    print_table(filled, layers)


def rewrite(
    name: str, options: dict[str, Any], print_layers: Callable[[list[dict[str, Any]]], None]
) -> None:
    """Call the function of `compress` with that name. It takes the command's options, but for those removed here."""
    keywords = dict(options)
    source, field, wandb, project, as_json = map(
        keywords.pop, ("source", "text_field", "wandb", "wandb_project", "as_json")
    )
    announce_loading()
    with contextlib.redirect_stdout(sys.stderr):
        from sparsetrain import compress
        from sparsetrain.data.stream import Text

        keywords |= {
            key: Text(options[key], field)
            for key in ("data", "eval_data")
            if options[key] is not None
        }
        model, first = open_source(source)
        run = (
            _start_wandb(project, user_path(options["out"]).resolve(), options)
            if wandb and first
            else None
        )
        report = getattr(compress, name)(**model, **keywords | {"skip": options["skip"] or ()})
    if not first:
        return
    values = dataclasses.asdict(report)
    if as_json:
        print(json.dumps(values, indent=2))
    else:
        print_layers(values["layers"])
        print(f"{report}\nWrote {options['out']}.")
    if run is not None:
        with contextlib.redirect_stdout(sys.stderr):
            _log_to_wandb(run, values)

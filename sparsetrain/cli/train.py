"""`sparsetrain train` and `sparsetrain prepare`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sparsetrain.common.console import announce_loading

if TYPE_CHECKING:
    from sparsetrain.config.schema import Config

TAKES_KEYS = {"ignore_unknown_options": True}  # so that a flag can be answered with its key

ConfigName = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG", help="A YAML file, or a preset: smoke, quickstart, 0.5b, 1b, 1.5b or 2b."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Such as data.path=books/ train.steps=500.",
        show_default=False,
    ),
]


def _load(config: str, overrides: list[str]) -> "Config":
    from sparsetrain.config.load import load_config, refuse_flags

    refuse_flags([config, *overrides])
    loaded = load_config(config, overrides)
    announce_loading()
    return loaded


def train(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the config and a memory estimate.")
    ] = False,
) -> None:
    """Train a model, or continue the one in run.dir."""
    loaded = _load(config, overrides or [])
    if dry_run:
        from sparsetrain.training.dry_run import describe

        print(describe(loaded))
        return
    from sparsetrain.training.distributed.launch import launch

    if summary := launch(loaded):
        print(summary)


def prepare(config: ConfigName, overrides: Overrides = None) -> None:
    """Tokenize a config's text into the cache, ahead of training."""
    loaded = _load(config, overrides or [])
    from sparsetrain.training.origin import Origin

    corpus = Origin(loaded).corpus()
    for name, tokens, folder in zip(loaded.data.paths, corpus.tokens, corpus.caches, strict=True):
        print(f"{name}: {tokens:,} tokens in {folder}")

"""The commands `sparsetrain train` and `sparsetrain prepare`.

Each imports what it needs only when it runs, so that `--help` and config errors are quick.
"""

from typing import TYPE_CHECKING, Annotated

import typer

from sparsetrain.cli.sweeps import choose_trial_folder, parameters_to_overrides
from sparsetrain.common.console import announce_loading

if TYPE_CHECKING:
    from sparsetrain.config.schema import Config

# An unknown flag reaches the command, whose error can then name the config key to use instead.
ACCEPT_UNKNOWN_FLAGS = {"ignore_unknown_options": True}

ConfigName = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG",
        help="A YAML file, or a preset: smoke, quickstart, 0.5b, 1b, 1.5b, 2b, 8b, study-small "
        "or study-wide. For the recommended recipe, add -normuon to quickstart, 0.5b, 1.5b or 8b.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Config keys to override, such as data.path=books/ train.steps=500.",
        show_default=False,
    ),
]


def train(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the config and a memory estimate.")
    ] = False,
) -> None:
    """Train a model, or continue the run in run.dir."""
    loaded = _load_config(config, overrides or [])
    if dry_run:
        from sparsetrain.training.dry_run import describe_run

        print(describe_run(loaded))
        return
    from sparsetrain.training.distributed.launch import launch

    if summary := launch(loaded):
        print(summary)


def prepare(config: ConfigName, overrides: Overrides = None) -> None:
    """Tokenize a config's text into the cache, ahead of training.

    Processes that run the same command share the work, and a repeated command continues it.
    """
    loaded = _load_config(config, overrides or [])
    from sparsetrain.training.inputs import RunInputs

    corpus = RunInputs(loaded).corpus(reread=True)
    for name, tokens, folder in zip(
        loaded.data.paths, corpus.token_counts, corpus.cache_folders, strict=True
    ):
        print(f"{name}: {tokens:,} tokens in {folder}")


def _load_config(source: str, overrides: list[str]) -> "Config":
    from sparsetrain.config.load import load_config, refuse_flags

    overrides = list(parameters_to_overrides(overrides))
    refuse_flags([source, *overrides])
    config = load_config(source, overrides)
    choose_trial_folder(config)
    announce_loading()
    return config

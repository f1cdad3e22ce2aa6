"""Take a training command as a W&B sweep's agent writes it.

The agent passes each parameter as `--name=value`, with the value spelled as Python prints it. Its
default command is `python PROGRAM --name=value ...`, which has no room for a subcommand.
"""

import ast
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparsetrain.config.schema import Config

_CONFIG_FLAG = "--config="
# A dotted key, or a section whose nested parameters come as a dict.
_PARAMETER = re.compile(r"--(\w+(?:\.\w+)+|\w+(?==\{))=(.*)", re.DOTALL)


def add_train_command(arguments: list[str]) -> list[str]:
    """Turn the arguments of `python -msparsetrain --config=NAME ...` into `train NAME ...`."""
    configs = [argument for argument in arguments if argument.startswith(_CONFIG_FLAG)]
    if not configs or not arguments[0].startswith("--"):
        return arguments
    others = [argument for argument in arguments if argument not in configs]
    return ["train", configs[-1].removeprefix(_CONFIG_FLAG), *others]


def parameters_to_overrides(arguments: list[str]) -> Iterator[str]:
    """Yield a `key=value` for each of the agent's parameters, and other arguments as they are."""
    for argument in arguments:
        match = _PARAMETER.fullmatch(argument)
        if match is None:
            yield argument
            continue
        name, text = match.groups()
        values = {name: text}
        if "." not in name:
            with contextlib.suppress(ValueError, SyntaxError, AttributeError, TypeError):
                values = {
                    f"{name}.{key}": str(item) for key, item in ast.literal_eval(text).items()
                }
        yield from (f"{key}={'null' if item == 'None' else item}" for key, item in values.items())


def choose_trial_folder(config: "Config") -> None:
    """In a sweep, move `run.dir` to a subfolder named by the trial's id, unless it is in one."""
    trial = os.environ.get("WANDB_RUN_ID")
    if os.environ.get("WANDB_SWEEP_ID") and trial and trial not in config.run.folder.parts:
        config.run.dir = str(Path(config.run.dir, trial))

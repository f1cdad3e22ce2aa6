"""Name an option in an error as its user wrote it: a flag in a command, and a keyword in Python.

The package's messages are written with flags.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from sparsetrain.common.errors import UserError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_FLAG = re.compile(r"(?<!\S)--([a-z][a-z-]*)")
_in_command = ContextVar("in_command", default=False)


@contextlib.contextmanager
def flags_in_errors() -> Iterator[None]:
    """Keep the flags in the errors of the functions that a command calls inside this context."""
    token = _in_command.set(True)
    try:
        yield
    finally:
        _in_command.reset(token)


def keywords_in_errors(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a public function's errors speak of `group_size`, and not of --group-size."""
    keywords = {name.replace("_", "-"): name for name in inspect.signature(function).parameters}
    keywords["asymmetric"] = "symmetric=False"

    def reword(flag: re.Match[str]) -> str:
        return f"`{keywords[flag[1]]}`" if flag[1] in keywords else flag[0]

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except UserError as error:
            if not _in_command.get():
                error.args = (_FLAG.sub(reword, str(error)),)
            raise

    return wrapper

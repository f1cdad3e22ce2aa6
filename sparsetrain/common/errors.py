"""The error and the warning for problems with a user's input or machine, and their wording."""

import difflib
import os
import traceback
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can fix. The command line prints it without a traceback."""


class FallbackWarning(UserWarning):
    """A slower implementation ran in place of the one asked for. The result is still exact."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, without the advice and traces that follow it."""
    return str(error).strip().partition("\n")[0]


def traceback_if_wanted(error: BaseException) -> str:
    """Return a newline and the error's traceback if SPARSETRAIN_TRACEBACK is set, or else ""."""
    if os.environ.get("SPARSETRAIN_TRACEBACK", "0") in ("", "0"):
        return ""
    return "\n" + "".join(traceback.format_exception(error)).rstrip()


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice nearest to `word`, or all of them if none is near."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from."


def require(section: object, prefix: str, **rules: tuple[bool, str]) -> None:
    """Validate the fields of a config section, and raise a `UserError` for the first bad one.

    For example, `require(self, "data", seq_len=(self.seq_len > 0, "positive"))` can raise
    "data.seq_len must be positive, not 0."

    Args:
        section: The object that holds the fields.
        prefix: The section's name in a config.
        rules: For each field, whether its value is valid, and the words for a valid value.
    """
    for name, (is_valid, expected) in rules.items():
        if not is_valid:
            raise UserError(f"{prefix}.{name} must be {expected}, not {getattr(section, name)!r}.")


def one_of(value: str, choices: tuple[str, ...]) -> tuple[bool, str]:
    """Return the rule, for `require`, that `value` is among `choices`."""
    return value in choices, f"one of {', '.join(choices)}"

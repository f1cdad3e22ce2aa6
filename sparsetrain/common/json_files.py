"""Read a JSON file in any encoding that `common.text` takes, with limits on size and nesting."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparsetrain.common.errors import UserError
from sparsetrain.common.text import read_small_text

_MAX_DEPTH = 32

Pairs = list[tuple[str, Any]]
"""The keys and values of one JSON object, in the order of the file."""


class BrokenJsonError(UserError):
    """A file could be read as text, but not as JSON."""


def reject_duplicate_keys(pairs: Pairs) -> dict[str, Any]:
    """Build a dict from `pairs`, and raise a `ValueError` if a key occurs twice.

    Pass this to `read_json` for a file that is written by hand, where the second of two equal keys
    would silently override the first.
    """
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)


def _check_depth(tree: Any) -> None:
    """Raise a `RecursionError` if `tree` nests too deeply, as the parser does at its own limit."""
    level = [tree]
    for _ in range(_MAX_DEPTH + 1):
        containers = [node for node in level if isinstance(node, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise RecursionError


def read_json(path: Path, limit: int, make_object: Callable[[Pairs], Any] | None = None) -> Any:
    """Return the content of a JSON file, or raise a `UserError` that names the file.

    Args:
        path: The file.
        limit: The most characters that the file may hold.
        make_object: A function that builds each JSON object, as json's `object_pairs_hook` does.
            A `ValueError` or `TypeError` from it is reported as a `BrokenJsonError`.
    """
    text = read_small_text(path, limit)
    try:
        tree = json.loads(text, object_pairs_hook=make_object)
        _check_depth(tree)
    except json.JSONDecodeError as error:
        reason = error if text.strip() else "it is empty"
        raise BrokenJsonError(f"{path} is not JSON, or is damaged: {reason}.") from error
    except (ValueError, TypeError) as error:
        raise BrokenJsonError(f"{path}: {error}.") from error
    except RecursionError as error:
        raise BrokenJsonError(
            f"{path} nests deeper than the limit of {_MAX_DEPTH} levels."
        ) from error
    return tree

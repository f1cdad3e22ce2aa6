"""Read a JSON file as people save it, within limits on its size and its nesting."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparsetrain.common.errors import UserError
from sparsetrain.common.text import read_small_text

_MAX_DEPTH = 32

Pairs = list[tuple[str, Any]]


class BrokenJsonError(UserError):
    """The file could be read as text, but not as JSON."""


def without_repeats(pairs: Pairs) -> dict[str, Any]:
    """For files written by hand, where the second of two equal keys would silently undo the first."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is given twice")
    return dict(pairs)


def _check_depth(tree: Any) -> None:
    level = [tree]
    for _ in range(_MAX_DEPTH + 1):
        if not (nodes := [node for node in level if isinstance(node, dict | list)]):
            return
        level = [
            child for node in nodes for child in (node.values() if isinstance(node, dict) else node)
        ]
    raise RecursionError


def read_json(path: Path, limit: int, make_object: Callable[[Pairs], Any] | None = None) -> Any:
    """Read a file of at most `limit` characters."""
    text = read_small_text(path, limit)
    try:
        _check_depth(tree := json.loads(text, object_pairs_hook=make_object))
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

"""YAML whose values stay as they were typed, for the schema to convert.

A standard loader reads `2:4` as 124, `off` as False and `010` as 8.
"""

import contextlib
import re
from typing import Any, ClassVar

import yaml

from sparsetrain.common.errors import UserError

_MAX_DEPTH, _MAX_NODES = 16, 100_000


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value.startswith("\xa0"):
                    problem = (
                        "it is indented with no-break spaces, as text copied from a web page can be"
                    )
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), ["~", "n", "N", ""]
)


def _size(value: Any, budget: int, depth: int = 0) -> int:
    """Count values with aliases expanded, giving up once past `budget`."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    total = 1
    for child in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        if total > budget:
            break
        total += _size(child, budget - total, depth + 1)
    return total


def _written_size(text: str) -> int:
    """Count values as they are written, giving up once past the limit. libyaml does so in a fraction of a second."""
    total = depth = 0
    with contextlib.suppress(yaml.YAMLError, UnicodeError):  # the loader words its errors better
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            total += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(
                event, yaml.CollectionEndEvent
            )
            if depth > _MAX_DEPTH + 1:
                raise RecursionError
            if total > _MAX_NODES:
                break
    return total


def parse_yaml(text: str, origin: str) -> Any:
    try:
        if (size := _written_size(text)) <= _MAX_NODES:
            tree = yaml.load(text, _Loader)
            size = _size(tree, _MAX_NODES)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: broken YAML: {error.problem}.") from error
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{origin}, line {number}: YAML cannot hold the character U+{error.character:04X}."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: broken YAML: {error}") from error
    except RecursionError as error:
        raise UserError(f"{origin} nests deeper than the limit of {_MAX_DEPTH} levels.") from error
    if size > _MAX_NODES:
        raise UserError(f"{origin} holds more than the limit of {_MAX_NODES:,} values.")
    return tree

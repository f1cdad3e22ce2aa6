"""Load YAML with its values left as they were typed, for the schema to convert.

A standard loader reads `2:4` as 124, `off` as False and `010` as 8. This one reads every untagged
scalar as a string, except for null. Anchors and aliases work, but `<<` is an ordinary key.
"""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import yaml

from sparsetrain.common.errors import UserError

_MAX_DEPTH = 16
_MAX_VALUES = 100_000
_NO_BREAK_SPACE = "\xa0"


class _YamlLimitError(Exception):
    """A document is too large or too deep. The message lacks its subject, the file's name."""


def _check_limits(count: int, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise _YamlLimitError(f"nests deeper than the limit of {_MAX_DEPTH} levels")
    if count > _MAX_VALUES:
        raise _YamlLimitError(f"holds more than the limit of {_MAX_VALUES:,} values")


class _PlainLoader(yaml.SafeLoader):
    """A `SafeLoader` that guesses no types, refuses duplicate keys, and stops at the limits."""

    # These are the rules that guess a scalar's type. The one for null is added back below.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._node_count = 0
        self._depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        # Checking node by node refuses an oversized file without parsing the rest of it.
        self._node_count += 1
        _check_limits(self._node_count, self._depth)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # PyYAML trusts a tag to fit its value, and raises whatever its conversion runs into.
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise yaml.MarkedYAMLError(
                problem=f"the value is no !!{node.tag.rpartition(':')[2]}",
                problem_mark=node.start_mark,
            ) from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)  # This refuses it.
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value.startswith(_NO_BREAK_SPACE):
                raise yaml.MarkedYAMLError(
                    problem="it is indented with no-break spaces, as text from a web page can be",
                    problem_mark=key.start_mark,
                )
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_PlainLoader.add_implicit_resolver(
    "tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), first=["~", "n", "N", ""]
)


def _depths(value: Any, depth: int = 0) -> Iterator[int]:
    """Yield the depth of `value` and of everything in it, once for each place where it is used."""
    yield depth
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _depths(child, depth + 1)


def parse_yaml(text: str, origin: str) -> Any:
    """Return the content of a YAML document, or raise a `UserError` that starts with `origin`."""
    try:
        tree = yaml.load(text, _PlainLoader)
        # Aliases can make a short document enormous or endless, so check it again as it expands.
        for count, depth in enumerate(_depths(tree), 1):
            _check_limits(count, depth)
    except _YamlLimitError as error:
        raise UserError(f"{origin} {error}.") from error
    except yaml.MarkedYAMLError as error:
        location = f"{origin}, line {error.problem_mark.line + 1}" if error.problem_mark else origin
        raise UserError(f"{location}: broken YAML: {error.problem}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{origin}, line {line}: YAML cannot hold the character U+{error.character:04X}."
        ) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin}: broken YAML: {error}") from error
    return tree

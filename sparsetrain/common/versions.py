"""The format header, by which everything that we store names its format and version.

The header is two keys at the top level of a JSON object or a checkpoint:

    {"format": "sparsetrain/run", "version": 1, ...}

docs/reference/file-formats.md lists the formats.
"""

from pathlib import Path
from typing import Any

from sparsetrain.common.errors import UserError
from sparsetrain.common.json_files import read_json

MAX_CHARACTERS = 2**26
"""The size limit for a JSON file in one of our formats."""


class NewerFormatError(UserError):
    """A file is valid, but a later release wrote it in a version that this one cannot read."""


def format_header(name: str, version: int) -> dict[str, Any]:
    """Return the keys that mark stored data as being in the format `name`, at `version`."""
    return {"format": f"sparsetrain/{name}", "version": version}


def check_format(stored: object, name: str, version: int, what: str) -> None:
    """Raise a `UserError` unless `stored` is a dict with a format header that we can read.

    Args:
        stored: The loaded data.
        name: The format that it must be in.
        version: The newest version that this release reads. Older ones pass.
        what: The subject of the error message, such as the file's path.
    """
    expected = format_header(name, version)["format"]
    if (
        not isinstance(stored, dict)
        or stored.get("format") != expected
        or not isinstance(stored.get("version"), int)
    ):
        raise UserError(f"{what} is not in the format {expected}.")
    if stored["version"] > version:
        raise NewerFormatError(
            f"{what} has format version {stored['version']}, and this release reads up to "
            f"{version}. Upgrade sparsetrain."
        )


def read_versioned_json(path: Path, name: str, version: int, **fields: type) -> dict[str, Any]:
    """Read a JSON file in one of our formats.

    Args:
        path: The file.
        name: The format that it must be in.
        version: The newest version that this release reads.
        fields: The keys that the file must have, each with the type of its value.
    """
    stored = read_json(path, MAX_CHARACTERS)
    check_format(stored, name, version, str(path))
    for field, expected_type in fields.items():
        if not isinstance(stored.get(field), expected_type):
            raise UserError(f"{path} is damaged: it has no proper {field}.")
    return dict(stored)

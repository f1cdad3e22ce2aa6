"""Everything stored says what it is and which version of its format it follows."""

from pathlib import Path
from typing import Any

from sparsetrain.common.errors import UserError
from sparsetrain.common.json_files import read_json

MAX_CHARACTERS = 2**26


class NewerFormatError(UserError):
    """The file is sound, but a later release wrote it."""


def stamp(name: str, version: int) -> dict[str, Any]:
    return {"format": f"sparsetrain/{name}", "version": version}


def check_format(stored: object, name: str, version: int, what: str) -> None:
    """Refuse anything but a mapping stamped `name`, at `version` or older. `what` starts the message."""
    expected = stamp(name, version)["format"]
    if (
        not isinstance(stored, dict)
        or stored.get("format") != expected
        or not isinstance(stored.get("version"), int)
    ):
        raise UserError(f"{what} is not in the format {expected}.")
    if stored["version"] > version:
        raise NewerFormatError(
            f"{what} has format version {stored['version']}, and this release reads up to {version}. "
            "Upgrade sparsetrain."
        )


def read_stamped(path: Path, name: str, version: int, **fields: type) -> dict[str, Any]:
    """Read a JSON file that `stamp` marked, and that must have `fields` of these types."""
    check_format(stored := read_json(path, MAX_CHARACTERS), name, version, str(path))
    if odd := [field for field, kind in fields.items() if not isinstance(stored.get(field), kind)]:
        raise UserError(f"{path} is damaged: it has no proper {odd[0]}.")
    return dict(stored)

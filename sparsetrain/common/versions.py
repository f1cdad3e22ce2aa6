"""Everything stored says what it is and which version of its format it follows."""

import json
from pathlib import Path
from typing import Any

from sparsetrain.common.errors import UserError


class NewerFormatError(UserError):
    """The file is sound, but a later release wrote it."""


def stamp(name: str, version: int) -> dict[str, Any]:
    return {"format": f"sparsetrain/{name}", "version": version}


def check_format(stored: object, name: str, version: int, what: str) -> None:
    """Refuse anything but a mapping stamped `name`, at `version` or older. `what` starts the message."""
    expected = stamp(name, version)["format"]
    if not isinstance(stored, dict) or stored.get("format") != expected or not isinstance(stored.get("version"), int):
        raise UserError(f"{what} is not a sparsetrain {name}.")
    if stored["version"] > version:
        raise NewerFormatError(
            f"{what} has format version {stored['version']}, and this release reads up to {version}. "
            "Upgrade sparsetrain."
        )


def read_stamped(path: Path, name: str, version: int) -> dict[str, Any]:
    """Read a JSON file that `stamp` marked."""
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    check_format(stored, name, version, str(path))
    return dict(stored)

"""Writing that leaves either the old thing or the whole new one."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparsetrain.common.errors import UserError

_PARTIAL = ".partial"


def user_path(name: str | Path) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, leave an unknown user's name as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def nearest_existing(path: Path) -> Path:
    """`path` itself, or the first of its parents that exists."""
    return next(place for place in (path, *path.parents) if place.exists())


def require_writable(folder: Path, out: str | Path) -> None:
    """Refuse a `folder` that can be neither made nor written to. `out` is what the user named."""
    nearest = nearest_existing(folder)
    if not nearest.is_dir():
        raise UserError(f"Cannot create files in {out}: {nearest} is a file.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(
            f"Cannot create files in {out}: {nearest} is not a folder that you may write to."
        )


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")


def remove(path: Path) -> None:
    """Delete a file or a folder. A kill cannot leave half of it under its name."""
    _remove(path.replace(_temporary_name(path)))


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or a new folder, which becomes `path` if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary_name(path)
    try:
        yield temporary
        for file in temporary.rglob("*") if temporary.is_dir() else [temporary]:
            if file.is_file():
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        _remove(temporary)


def remove_partial(folder: Path, name: str = "*") -> None:
    """Delete what a killed writer left of `name`. The caller makes sure that none is at work."""
    for path in folder.glob(f".{name}.*{_PARTIAL}"):
        _remove(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_picture_path(path: Path, option: str) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise UserError(f"{option} takes a file that ends in {', '.join(_SUFFIXES)}, not {path}.")
    require_writable(path.parent, path.parent)


def write_picture(figure: "Figure", path: Path) -> None:
    with atomic(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)

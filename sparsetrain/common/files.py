"""Check the paths that a user gives, and write or delete files and folders atomically.

A writer works under a hidden temporary name, `.NAME.RANDOM.partial`, and renames its result when it
is complete. So a process that is killed leaves either the old content or all of the new.
"""

import contextlib
import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from sparsetrain.common.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PARTIAL_SUFFIX = ".partial"
_RANDOM_CHARACTERS = 8
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


# Paths


def user_path(name: str | Path) -> Path:
    """Return `name` with `~` expanded. Unlike `Path.expanduser`, an unknown `~user` is no error."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, or else the closest of its parents that does."""
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def require_writable(folder: Path, out: str | Path) -> None:
    """Raise a `UserError` unless `folder` can be written to, or created.

    Args:
        folder: The folder to check.
        out: The path as the user gave it, for the message.
    """
    nearest = nearest_existing(folder)
    if not nearest.is_dir():
        raise UserError(f"Cannot create files in {out}: {nearest} is a file.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(
            f"Cannot create files in {out}: {nearest} is not a folder that you may write to."
        )


def check_plot_path(path: Path, option: str) -> None:
    """Raise a `UserError` that names the flag `option` unless a plot can be written to `path`."""
    if path.suffix.lower() not in _PLOT_SUFFIXES or path.is_dir():
        suffixes = ", ".join(_PLOT_SUFFIXES)
        raise UserError(f"{option} takes a file that ends in {suffixes}, not {path}.")
    require_writable(path.parent, path.parent)


# Atomic writes


def _temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:_RANDOM_CHARACTERS]}{_PARTIAL_SUFFIX}")


def _flush_to_disk(path: Path) -> None:
    """Call fsync on a file, or on every file below a folder."""
    candidates = path.rglob("*") if path.is_dir() else [path]
    for file in candidates:
        if file.is_file():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, at which the caller creates a file or a folder.

    If the `with` block succeeds, the result is flushed to disk and renamed to `path`. Otherwise it
    is deleted. A file replaces an existing file, but a folder can replace only an empty folder.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary_path(path)
    try:
        yield temporary
        _flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        _delete(temporary)


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse at once if another process is writing `path`, and clear what a killed one left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is writing {path}.") from None
    try:
        # The pattern is exact, so that `model` leaves a running writer of `model.v2` alone.
        pattern = f".{glob.escape(path.name)}.{'?' * _RANDOM_CHARACTERS}{_PARTIAL_SUFFIX}"
        for leftover in path.parent.glob(pattern):
            _delete(leftover)
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write an indented JSON file atomically."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_plot(figure: "Figure", path: Path) -> None:
    """Save a matplotlib figure atomically, in the format that the suffix of `path` names."""
    with atomic(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)


# Deleting


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Delete a file or a folder. It is renamed first, so a kill cannot leave half of it behind."""
    _delete(path.replace(_temporary_path(path)))


def remove_partial(folder: Path, name: str = "*") -> None:
    """Delete the temporary files that killed writers of `name` (a glob) left in `folder`.

    The caller must make sure that no such writer is still running.
    """
    for path in folder.glob(f".{name}.*{_PARTIAL_SUFFIX}"):
        _delete(path)

"""Choose which of the files in a folder, or of a glob's matches, hold the documents."""

import fnmatch
import glob
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.run_files import belongs_to_a_run
from sparsetrain.common.text import text_chunks
from sparsetrain.data.data_source import ReadOptions
from sparsetrain.data.documents import PLAIN_TEXT, describe_file_types, find_file_type
from sparsetrain.data.records import NoSuchFieldError
from sparsetrain.data.token_files import COMPANION_SUFFIXES, TOKEN_SUFFIXES

_CARD = re.compile(
    r"(readme|licen[cs]e|datasheet|changelog|citation|contributing|notice|terms[_-]of[_-]use)"
    r"([._-][a-z]{2}([_-][a-z]{2})?)?"  # a language, as in README_zh-CN.md
    r"\.(md|txt)",
    re.IGNORECASE,
)
# A card of the Hub starts with YAML that has keys such as these.
_HUB_CARD = re.compile(
    r"---\n(.*\n)*?(configs|dataset_info|task_categories|size_categories|license):"
)
# What `save_to_disk` and `map` write beside a dataset's rows.
_DATASET_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow")
_LARGEST_METADATA_BYTES = 2**22
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(?![a-z])")
_HELD_OUT_SPLIT = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])")

log = logging.getLogger(__name__)


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in TOKEN_SUFFIXES


def match_glob(pattern: str, options: ReadOptions) -> list[Path]:
    """Return the matches of a glob, and refuse one that leads through an unreadable folder."""
    parts = user_path(pattern).parts
    for depth in range(len(parts) if options.record.rules > 1 else 0):
        if any(map(glob.has_magic, parts[: depth + 1])):
            for folder in glob.glob(f"{Path(*parts[:depth])}/", recursive=True):  # noqa: PTH207
                try:
                    # With the dot, this also needs the right to enter the folder.
                    with os.scandir(f"{folder}.") as entries:
                        names = [entry.name for entry in entries]
                except OSError as error:
                    _refuse_unreadable(error)
                    continue
                if depth < len(parts) - 1:
                    _refuse_broken_links(folder, fnmatch.filter(names, parts[depth]))
    return [Path(match) for match in glob.glob(str(Path(*parts)), recursive=True)]  # noqa: PTH207


def _refuse_unreadable(error: OSError) -> None:
    folder = Path(error.filename)
    if folder.name != "lost+found":  # Only root reads this folder of every disk.
        raise UserError(
            f"Cannot read the folder {folder}: {error.strerror}. Its text would be missing."
        ) from error


def _refuse_broken_links(folder: str, names: list[str]) -> None:
    """Refuse a link to a folder that is gone, as on a disk that is not mounted."""
    for link in (Path(folder, name) for name in names if "." not in name):
        if link.is_symlink() and not link.exists():
            raise UserError(
                f"{link} links to {link.readlink()}, which does not exist. Its text would be "
                "missing."
            )


def _walk(folder: Path, rules: int) -> Iterator[Path]:
    """Yield every file below `folder` that is not hidden, following symbolic links."""
    visited = set()
    on_error = _refuse_unreadable if rules > 1 else None
    for parent, subfolders, files in os.walk(folder, onerror=on_error, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:  # reached again through a link, which may be a loop
            subfolders.clear()
            continue
        visited.add(real_parent)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if rules > 1:
            _refuse_broken_links(parent, files)
        if rules > 1 and "dataset_dict.json" in files and "train" in subfolders:
            log.info("%s: reading only the split train.", parent)
            subfolders[:] = ["train"]
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def choose_files(name: str, matches: list[Path], options: ReadOptions) -> list[Path]:
    """Return the files to read, in order: either all of documents, or all of token ids.

    Args:
        name: The source as the user named it.
        matches: The files and folders that the name stands for.
        options: How to read them.
    """
    rules = options.record.rules
    candidates: set[Path] = set()
    for match in matches:
        candidates.update(_walk(match, rules) if match.is_dir() else [match])
    files = sorted(file for file in candidates if not belongs_to_a_run(file))

    if rules == 1:
        chosen = [file for file in files if _first_rules(file) == 1]
    elif files == [user_path(name)]:
        chosen = [file for file in files if find_file_type(file) or is_token_file(file)]
    else:
        files = [file for file in files if not _is_companion(file)]
        readable, errors = _without_metadata(list(filter(find_file_type, files)), options.field)
        if cards := _find_cards(readable, files):
            log.info("%s: leaving out %s, which describes the data.", name, min(cards))
            files = [file for file in files if file not in cards]
        chosen = [file for file in readable if file not in cards]
        chosen = chosen or [file for file in files if is_token_file(file)]
        if errors and not chosen:
            raise errors[0]

    if not chosen:
        reason = ", going by its extension" if user_path(name).is_file() else ""
        raise UserError(
            f"No text found in {name}{reason}. We read {describe_file_types()}, and token ids in "
            f"{', '.join(TOKEN_SUFFIXES)}."
        )
    if skipped := sorted(set(files) - set(chosen)):
        token_files = [file for file in skipped if is_token_file(file)]
        log.warning(
            "%s: skipping %d file(s) of other types or without the field, such as %s.%s",
            name,
            len(skipped),
            (token_files or skipped)[0],
            " To read token ids and not the text, name them by a glob." if token_files else "",
        )
    _warn_of_held_out_files(name, chosen)
    return chosen


def _warn_of_held_out_files(name: str, files: list[Path]) -> None:
    """Warn if the files seem to be a dataset's training split together with another one."""
    common = len(os.path.commonpath(files))
    names = {file: str(file)[common:].lower() for file in files}
    others = [file for file in files if not _TRAINING_SPLIT.search(names[file])]
    held_out = [file for file in others if _HELD_OUT_SPLIT.search(names[file])]
    if held_out and len(others) < len(files):
        log.warning(
            "Warning: %s: %d file(s) such as %s are read together with the training split. To "
            "read one split alone, name its files by a glob.",
            name,
            len(held_out),
            held_out[0],
        )


def _first_rules(file: Path) -> int | None:
    """Return the first version of the rules that reads documents from such a file."""
    file_type = find_file_type(file)
    return file_type.since if file_type else None


def _is_companion(file: Path) -> bool:
    return file.name.endswith(COMPANION_SUFFIXES) or bool(_DATASET_METADATA.fullmatch(file.name))


def _without_metadata(files: list[Path], field: str) -> tuple[list[Path], list[UserError]]:
    """Leave out the JSON files and tables that only lie beside the data, as a manifest does.

    Their first record tells. A large one that is the only kind of data is never left out, and
    neither is a damaged one among others of its type.

    Returns:
        The other files, and why each of those cannot be read.
    """
    has_plain_data = any(_first_rules(f) == 1 and not _CARD.fullmatch(f.name) for f in files)
    kept = []
    errors = {}
    for file in files:
        file_type = find_file_type(file)
        assert file_type is not None
        is_small = file.stat().st_size < _LARGEST_METADATA_BYTES
        if file_type.since > 1 and (has_plain_data or is_small):
            try:
                next(file_type.read(file, field), None)
            except UserError as error:
                if not has_plain_data and not isinstance(error, NoSuchFieldError):
                    raise
                errors[file] = error
                continue
        kept.append(file)
    kept_types = set(map(find_file_type, kept))
    for file, failure in errors.items():
        if find_file_type(file) in kept_types and not isinstance(failure, NoSuchFieldError):
            raise failure
    return kept, list(errors.values())


def _find_cards(readable: list[Path], files: list[Path]) -> set[Path]:
    """Return the files that describe a dataset. Among other prose, a README is prose too."""
    cards = {file for file in readable if _CARD.fullmatch(file.name)}
    others = [file for file in readable if file not in cards]
    if any(find_file_type(file) is not PLAIN_TEXT for file in others):
        return cards
    if not others and len(files) > len(cards):
        return cards
    return {card for card in cards if _HUB_CARD.match(next(text_chunks(card), ""))}

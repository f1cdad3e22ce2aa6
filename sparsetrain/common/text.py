"""Open text as people save it: compressed or not, with a BOM, in UTF-16, with any line ending."""

import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from sparsetrain.common.errors import UserError

COMPRESSIONS = (".gz", ".xz", ".zst")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SIGNATURES = {b"\x1f\x8b": ".gz", b"\xfd7zX": ".xz", b"\x28\xb5\x2f\xfd": ".zst"}
_LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"
_CHUNK = 2**18  # characters
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # bytes that do not decode arrive as lone surrogates


def _open_bytes(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zst":
        import pyarrow

        return pyarrow.CompressedInputStream(path.open("rb"), "zstd")
    return {".gz": gzip.open, ".xz": lzma.open}.get(suffix, open)(path, "rb")  # type: ignore[operator]


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Yield the file's text with "\\n" line ends. Pass what is read through `check_text`."""
    try:
        with io.BufferedReader(_open_bytes(path)) as raw:
            start = raw.peek(4)
            if suffix := next(
                (name for mark, name in _SIGNATURES.items() if start.startswith(mark)), None
            ):
                raise UserError(
                    f"{path} holds {suffix} data, which its name does not say. Unpack it, or rename it."
                )
            encoding = next(
                (name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig"
            )
            yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise UserError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error


def check_downloaded(start: str, path: Path) -> None:
    """Refuse what a clone without Git LFS leaves in place of a large file."""
    if start.startswith(_LFS_POINTER):
        raise UserError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )


def check_text(text: str, path: Path, first_line: int) -> None:
    """Refuse text, read from `first_line` of `path` on, that holds a NUL or bytes that did not decode."""
    if first_line == 1:
        check_downloaded(text, path)
    if found := _NOT_TEXT.search(text):
        if "\0" in text:
            raise UserError(
                f"{path} is a binary file, or UTF-16 without a byte order mark. Text must be UTF-8."
            )
        line = first_line + text.count("\n", 0, found.start())
        raise UserError(
            f"{path}, line {line}: not valid UTF-8. Save the file as UTF-8, or leave it out if binary."
        )


def text_chunks(path: Path) -> Iterator[str]:
    """Yield a file of any size in checked parts."""
    with open_text(path) as stream:
        line = 1
        while chunk := stream.read(_CHUNK):
            check_text(chunk, path, line)
            line += chunk.count("\n")
            yield chunk


def read_small_text(path: Path, limit: int) -> str:
    """Read a whole file of at most `limit` characters."""
    chunks, length = [], 0
    for chunk in text_chunks(path):
        if (length := length + len(chunk)) > limit:
            raise UserError(f"{path} is longer than the limit of {limit:,} characters.")
        chunks.append(chunk)
    return "".join(chunks)

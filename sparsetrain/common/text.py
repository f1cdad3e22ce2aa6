"""Read text files as people save them, and refuse files that are not text.

A file may be compressed, may have any line ending, and may be UTF-8, or UTF-16 or UTF-32 with a
byte order mark (BOM).
"""

import codecs
import contextlib
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from sparsetrain.common.errors import UserError

COMPRESSIONS = (".gz", ".xz", ".zst")

_COMPRESSION_BY_MAGIC = {b"\x1f\x8b": ".gz", b"\xfd7zX": ".xz", b"\x28\xb5\x2f\xfd": ".zst"}
# UTF-32 comes first, because its little-endian BOM starts with that of UTF-16.
_ENCODING_BY_BOM = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"
_CHUNK_CHARACTERS = 2**18
# A NUL, or a lone surrogate, which is what `open_text` makes of a byte that does not decode.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def _open_decompressed(path: Path) -> Any:
    """Open a file as a stream of bytes, which is decompressed if the file's suffix says so."""
    suffix = path.suffix.lower()
    if suffix == ".gz":
        return gzip.open(path, "rb")
    if suffix == ".xz":
        return lzma.open(path, "rb")
    if suffix == ".zst":
        import pyarrow

        return pyarrow.CompressedInputStream(path.open("rb"), "zstd")
    return path.open("rb")


def _open_span(path: Path, span: range) -> Any:
    import pyarrow

    return pyarrow.OSFile(os.fsencode(path)).get_stream(span.start, len(span))


def _detect_encoding(first_bytes: bytes, path: Path) -> str:
    """Return the encoding that a file's BOM names, or UTF-8. Refuse data that is compressed."""
    for magic, suffix in _COMPRESSION_BY_MAGIC.items():
        if first_bytes.startswith(magic):
            raise UserError(
                f"{path} holds {suffix} data, which its name does not say. Unpack it, or rename it."
            )
    for bom, encoding in _ENCODING_BY_BOM.items():
        if first_bytes.startswith(bom):
            return encoding
    return "utf-8-sig"


@contextlib.contextmanager
def open_text(path: Path, span: range | None = None) -> Iterator[TextIO]:
    """Open a text file for reading, with every line ending translated to a newline.

    Invalid UTF-8 raises no error here. Pass what you read to `check_text`, which names the line.

    Args:
        path: The file.
        span: The bytes to read, of a file that is not compressed. None reads all.
    """
    try:
        source = _open_decompressed(path) if span is None else _open_span(path, span)
        with io.BufferedReader(source) as stream:
            encoding = _detect_encoding(stream.peek(4), path)
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}.") from error


def check_not_lfs_pointer(start: str, path: Path) -> None:
    """Refuse the pointer that a clone without Git LFS holds in place of a large file.

    Args:
        start: The first characters of the file.
        path: The file, for the message.
    """
    if start.startswith(_LFS_POINTER):
        raise UserError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its repository."
        )


def is_text(text: str) -> bool:
    """Return whether `text` has no NUL and no bytes that did not decode."""
    try:
        text.encode()  # many times faster than a search
    except UnicodeEncodeError:
        return False
    return "\0" not in text


def check_text(text: str, path: Path, first_line: int) -> None:
    """Refuse text that holds a NUL or bytes that did not decode.

    Args:
        text: A part of the file, as `open_text` gave it.
        path: The file, for the message.
        first_line: The number of the line on which `text` starts, counted from 1.
    """
    if first_line == 1:
        check_not_lfs_pointer(text, path)
    bad_character = None if is_text(text) else _NOT_TEXT.search(text)
    if bad_character is None:
        return
    if "\0" in text:
        raise UserError(
            f"{path} is a binary file, or UTF-16 without a byte order mark. Text must be UTF-8."
        )
    line = first_line + text.count("\n", 0, bad_character.start())
    raise UserError(
        f"{path}, line {line}: not valid UTF-8. Save the file as UTF-8, or leave it out if binary."
    )


def text_chunks(path: Path) -> Iterator[str]:
    """Yield a text file of any size in chunks of bounded length, each checked by `check_text`."""
    with open_text(path) as stream:
        line = 1
        while chunk := stream.read(_CHUNK_CHARACTERS):
            check_text(chunk, path, line)
            line += chunk.count("\n")
            yield chunk


def read_small_text(path: Path, limit: int) -> str:
    """Return the whole of a text file, or refuse it if it has more than `limit` characters."""
    chunks = []
    length = 0
    for chunk in text_chunks(path):
        length += len(chunk)
        if length > limit:
            raise UserError(f"{path} is longer than the limit of {limit:,} characters.")
        chunks.append(chunk)
    return "".join(chunks)

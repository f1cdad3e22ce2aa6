"""The entries of the token cache. Each is a folder of two files:

tokens.bin    one flat array of little-endian 16- or 32-bit ids
tokens.json   the format header, the array's length, dtype and SHA-256, and what the text held
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsetrain.common.cache import Cache
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import write_json
from sparsetrain.common.versions import NewerFormatError, format_header, read_versioned_json
from sparsetrain.data.file_states import FileState, run_scans, sha256_scan

_FORMAT = "token-cache"
_VERSION = 1

IDS_FILE = "tokens.bin"
BYTES_PER_ID = {"<u2": 2, "<u4": 4}


class TokenArray(NamedTuple):
    """One source's token ids.

    Attributes:
        ids: A flat array, or something that is measured, sliced and converted like one.
        checksum: A digest of the ids.
        folder: The folder that holds them.
        has_chats: Whether some documents were chats.
        spelt_out: A special token that the text spelt out, and that was encoded as plain text.
    """

    ids: Any
    checksum: str
    folder: Path
    has_chats: bool = False
    spelt_out: str | None = None


def describe_tokens(
    folder: Path, tokens: int, dtype: str, sha256: str, has_chats: bool, spelt_out: str | None
) -> None:
    """Complete an entry whose `IDS_FILE` has been written."""
    metadata = {"tokens": tokens, "dtype": dtype, "sha256": sha256}
    contents = {"has_chats": has_chats, "spelt_out": spelt_out}
    write_json(folder / "tokens.json", format_header(_FORMAT, _VERSION) | metadata | contents)


def _damaged_error(folder: Path, reason: object) -> UserError:
    return UserError(
        f"The token cache {folder} is damaged. Delete that folder, and it will be built again. "
        f"{reason}"
    )


def open_tokens(folder: Path) -> TokenArray:
    """Memory-map a cache entry without reading it. Its length is verified, but not its checksum."""
    try:
        metadata = read_versioned_json(
            folder / "tokens.json", _FORMAT, _VERSION, tokens=int, dtype=str, sha256=str
        )
    except NewerFormatError:
        raise
    except UserError as error:
        raise _damaged_error(folder, error) from error

    file = folder / IDS_FILE
    expected_bytes = metadata["tokens"] * BYTES_PER_ID.get(metadata["dtype"], 0)
    if expected_bytes == 0 or not file.is_file() or file.stat().st_size != expected_bytes:
        raise _damaged_error(folder, f"{IDS_FILE} does not have its stated length.")
    return TokenArray(
        ids=np.memmap(file, metadata["dtype"], mode="r"),
        checksum=metadata["sha256"],
        folder=folder,
        has_chats=bool(metadata.get("has_chats")),
        spelt_out=metadata.get("spelt_out"),
    )


def verify_tokens(name: str, array: TokenArray, cache: Cache, reread: bool) -> None:
    """Refuse an entry whose ids lack their checksum.

    Args:
        name: The source's name, for the progress bar.
        array: The entry.
        cache: The cache that holds it.
        reread: Whether to read a large entry even if nothing has written to it since it was last
            verified. That finds the damage which a disk does by itself.
    """
    scan = sha256_scan(FileState.of(array.folder / IDS_FILE))
    (checksum,) = run_scans(f"the tokens of {name}", [scan], cache, reread)
    if checksum != array.checksum:
        raise _damaged_error(array.folder, f"{IDS_FILE} does not have its stated checksum.")

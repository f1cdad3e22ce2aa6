"""Turn a failure inside `transformers` into one message, which names the file at fault if there is one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import transformers
from safetensors import SafetensorError, safe_open

from sparsetrain.common.console import console
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.text import check_downloaded
from sparsetrain.models.folder_files import read_object

_WEIGHT_FILES = ("model.safetensors.index.json", "model*.safetensors")


@contextlib.contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn whatever goes wrong into one `UserError`, without the library's own report before it."""
    logs = transformers.logging
    verbosity, hide_bars = (
        logs.get_verbosity(),
        logs.is_progress_bar_enabled() and not console.is_terminal,
    )
    logs.set_verbosity_error()
    if hide_bars:
        logs.disable_progress_bar()
    try:
        yield
    except (
        Exception
    ) as error:  # from the Hub client, the config classes, the JSON reader or a Rust library
        reason = " ".join(str(error).split("\n\n")[0].split()).rstrip(".") or type(error).__name__
        raise UserError(f"{failure}: {reason}.") from error
    finally:
        logs.set_verbosity(verbosity)
        if hide_bars:
            logs.enable_progress_bar()


def _check_file(path: Path) -> None:
    with path.open("rb") as stream:
        start = stream.read(64)
    if path.suffix == ".json":
        read_object(path)
        if not start.lstrip().startswith(b"{"):
            raise UserError(
                f"{path} has a byte order mark, which transformers cannot read. Save it as plain UTF-8."
            )
        return
    check_downloaded(start.decode("latin-1"), path)
    try:
        with safe_open(path, "pt"):
            pass
    except SafetensorError as error:
        raise UserError(
            f"{path} is damaged, cut short or no safetensors file ({error})."
        ) from error


@contextlib.contextmanager
def naming_the_file(folder: str | Path, patterns: tuple[str, ...]) -> Iterator[None]:
    """If the block fails, raise for the first of these files that is at fault. Libraries rarely say which it is."""
    try:
        yield
    except UserError:
        for pattern in patterns:
            for path in sorted(filter(Path.is_file, Path(folder).glob(pattern))):
                _check_file(path)
        raise


@contextlib.contextmanager
def reading_weights(source: str | Path) -> Iterator[None]:
    failure = f"Cannot load the weights of {source}, which may be missing or damaged"
    with naming_the_file(user_path(source), _WEIGHT_FILES), explaining(failure):
        yield

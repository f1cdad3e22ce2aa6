"""Writing a matplotlib figure, in the format that its file's name asks for."""

from pathlib import Path
from typing import TYPE_CHECKING

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import atomic, require_writable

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

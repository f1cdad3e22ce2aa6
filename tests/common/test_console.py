"""What the console prints."""

import pytest
from rich.text import Text

from sparsetrain.common.console import print_table


@pytest.mark.parametrize(("width", "fits"), [(40, True), (10, False)])
def test_a_table_fits_the_terminal_but_cuts_no_word(monkeypatch, capsys, width, fits):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    row = {"name": "layers.10.down_proj", "status": "cannot run: the kernels need an NVIDIA GPU"}
    print_table({key: (key, "{}") for key in row}, [row])
    shown = Text.from_ansi(capsys.readouterr().out).plain
    assert set(" ".join(row.values()).split()) <= set(shown.split())
    assert (max(map(len, shown.splitlines())) <= width) == fits

"""`sparsetrain report`: reading a metrics file in any state, and plotting it."""

import json
import math
import re
from pathlib import Path

import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.cli.main import app
from sparsetrain.runs.history import LOSS, read_history
from sparsetrain.runs.report import draw, run_names, write_report

STORED = Path(__file__).parents[1] / "stored/checkpoint-1"


def line(step, loss=2.0, layers=(30, 600)):
    """Return one line of metrics. `layers` holds each layer's non-zeros, and is empty if dense."""
    row = {"step": step, LOSS: loss, "throughput/tokens_per_s": 1e5}
    row |= {f"nonzeros/layer_{index:02d}": count for index, count in enumerate(layers)}
    if layers:
        row["sparsity/nonzeros"] = sum(layers) / len(layers)
    return json.dumps(row) + "\n"


def write_metrics(folder, *lines, **file_options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(lines), **file_options)
    return folder / "metrics.jsonl"


def test_the_command_draws_a_real_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["report", str(STORED), str(STORED / "metrics.jsonl")])
    assert result.exit_code == 0
    assert result.stdout == "checkpoint-1: steps 1 to 4\nWrote report.png.\n"
    assert [file.read_bytes()[:4] for file in tmp_path.iterdir()] == [b"\x89PNG"]


def test_replayed_steps_replace_all_that_followed_them(tmp_path):
    first = [line(step, 9.0) for step in (1, 10, 20, 30)]
    history = read_history(
        write_metrics(tmp_path, *first, line(15, 3.0), line(20, 5.0), line(20, 2.0))
    )
    assert history.curves[LOSS] == ([1, 10, 15, 20], [9, 9, 3, 2])
    assert history.layers[1] == ([1, 10, 15, 20], [600] * 4)
    assert history.step_range == (1, 20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_crlf_blank_lines_and_an_unfinished_last_line_change_nothing(
    tmp_path, encoding, caplog
):
    file = write_metrics(
        tmp_path, line(1), "\n", line(2), line(3)[:25], encoding=encoding, newline="\r\n"
    )
    clean = write_metrics(tmp_path / "clean", line(1), line(2))
    assert read_history(file).curves == read_history(clean).curves
    assert not caplog.text


def test_damaged_lines_are_skipped_with_a_warning(tmp_path, caplog):
    damaged = (
        line(2)[:25] + line(3),
        "[1]\n",
        '{"step": "4"}\n',
        '{"step": NaN}\n',
        "[" * 9999 + "\n",
        "\0\0\n",
    )
    assert read_history(write_metrics(tmp_path, line(1), *damaged, line(5))).curves[LOSS].steps == [
        1,
        5,
    ]
    assert re.search(r" 6 line.* line 2\b", caplog.text)


def test_each_panel_shows_its_metric_and_a_dense_run_has_no_layers(tmp_path):
    sparse = read_history(write_metrics(tmp_path / "sparse", line(1, 5.0), line(2, 4.0, (0, 40))))
    dense = read_history(write_metrics(tmp_path / "dense", line(1, 6.0, ()), line(2, 3.0, ())))
    figure = draw([dense, sparse], ["dense", "sparse"])
    plotted = {
        axes.get_title(): [list(curve.get_ydata()) for curve in axes.lines] for axes in figure.axes
    }
    assert plotted == {
        "loss": [[6, 3], [5, 4]],
        "tokens per second": [[1e5, 1e5]] * 2,
        "non-zeros per token, mean of the layers": [[315, 20]],
        "non-zeros by layer: sparse": [[30, 0], [600, 40]],
    }
    assert figure.axes[2].lines[0].get_color() == figure.legends[0].get_lines()[1].get_color()
    titles = [axes.get_title() for axes in draw([dense], ["dense"]).axes]
    assert titles == ["loss", "tokens per second"]


def test_a_lone_value_is_marked_and_so_is_a_loss_that_is_not_finite(tmp_path):
    losses = [3.0, None, math.nan, math.inf, "x", 10**400, 2.0, 1.0]
    lines = [line(step, loss, layers=()) for step, loss in enumerate(losses, 1)]
    history = read_history(write_metrics(tmp_path, *lines))
    curve, crosses = draw([history], ["run"]).axes[0].lines
    assert curve.get_marker() == "."
    assert list(curve.get_markevery()) == [True] + [False] * 7
    assert list(crosses.get_xdata()) == [2, 3, 4, 5, 6]


def test_run_names_are_distinct_and_not_taken_for_markup(tmp_path):
    names = [r"$\frac$ <b>&", "_hidden", "a/run", "b/run"]
    for name in names:
        write_metrics(tmp_path / name, line(1, layers=(30,) if "$" in name else ()))
    out = tmp_path / "new/plot.SVG"
    with rc_context({"svg.fonttype": "none"}):
        write_report([str(tmp_path / name) for name in names], out)
    for name in (
        r"$\frac$ &lt;b&gt;&amp;",
        r"non-zeros by layer: $\frac$ &lt;b&gt;&amp;",
        *names[1:],
    ):
        assert f">{name}</text>" in out.read_text()
    files = [Path("/x/a\udcff\n/metrics.jsonl"), Path("/x/old.jsonl")]
    assert run_names(files) == ["a??", "old.jsonl"]


@pytest.mark.parametrize(
    ("run", "out", "pattern"),
    [
        ("missing", "a.png", "no run .*missing"),
        ("runs", "a.png", r"^runs .*metrics\.jsonl.* runs/good"),
        ("new", "a.png", "^new .*no step"),
        ("empty", "a.png", r"empty/metrics\.jsonl .*train/loss"),
        ("new/sparsetrain-run.json", "a.png", r"run\.json .*train/loss"),
        ("long", "a.png", "line 1: .*1,048,576 characters"),
        ("runs/good", "a.txt", r"--out .*\.png.* a\.txt"),
        ("runs/good", "empty/metrics.jsonl/a.png", r"empty/metrics\.jsonl is a file"),
    ],
)
def test_what_cannot_be_drawn_is_refused(tmp_path, monkeypatch, run, out, pattern):
    monkeypatch.chdir(tmp_path)
    for name, text in {"runs/good": line(1), "empty": "", "long": "x" * 2**21}.items():
        write_metrics(Path(name), text)
    Path("new").mkdir()
    Path("new/sparsetrain-run.json").write_text("{}\n")
    with pytest.raises(UserError, match=pattern):
        write_report([run], Path(out))
    assert not Path(out).exists()


def test_more_runs_than_colours_are_refused(tmp_path):
    runs = [str(write_metrics(tmp_path / str(index), line(1))) for index in range(21)]
    with pytest.raises(UserError, match=r"20 runs.* 21"):
        write_report(runs, tmp_path / "a.png")


def test_a_failed_write_leaves_the_old_plot(tmp_path, monkeypatch):
    def run_out_of_room(figure, file, **_):
        file.write_text("half")
        raise OSError("No space left")

    monkeypatch.setattr(Figure, "savefig", run_out_of_room)
    out = tmp_path / "a.png"
    out.write_text("old")
    with pytest.raises(OSError, match="No space"):
        write_report([str(STORED)], out)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_short_runs_layers_fill_their_panel(tmp_path):
    runs = [
        read_history(write_metrics(tmp_path / str(last), line(1), line(last))) for last in (20, 700)
    ]
    ends = {axes.get_title(): axes.get_xlim()[1] for axes in draw(runs, ["short", "long"]).axes}
    assert ends["non-zeros by layer: short"] < 21
    assert ends["non-zeros by layer: long"] == ends["loss"] > 700

"""`bench quality` trains its arms in parts, and finds the time to a loss from whole runs only."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sparsetrain import UserError
from sparsetrain.bench.quality import study
from sparsetrain.bench.quality.comparison import ArmComparison
from sparsetrain.bench.quality.results import RunResult, elapsed_seconds, read_results
from sparsetrain.cli.main import app
from sparsetrain.config.load import load_config
from sparsetrain.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "stored" / "quality-run-1"
STUDIES = Path(__file__).parents[2] / "docs" / "studies"
TINY = ["smoke", "wandb.mode=disabled", "optim.name=muon", "model.layers=1", "data.seq_len=16"]
BUDGET = "--tokens=512"

# A worker that is set up as a study's are, prints its process id, and then waits for work.
IDLE_WORKER = """
import os, time
from sparsetrain.bench.quality.study import _start_worker
_start_worker()
print(os.getpid(), flush=True)
time.sleep(600)
"""


def invoke(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def run_study(out, *arguments):
    return invoke("bench", "quality", *TINY, "--out", out, *arguments)


def result(arm, tokens, loss, seconds, lr=1e-3, seed=0, device="H100"):
    identity = {"arm": arm, "tokens": tokens, "lr": lr, "seed": seed, "settings": {}, "texts": {}}
    losses = {} if loss is None else {"validation": loss}
    return RunResult(**identity, device=device, losses=losses, seconds=seconds)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(study, "train", lambda config: pytest.fail("A run was trained."))


def test_the_four_arms_are_trained_once_and_scored_as_eval_scores_them(tmp_path, monkeypatch):
    text = tmp_path / "held out.txt"
    text.write_text("def main():\n    return 1\n" * 20)
    out = tmp_path / "study"
    arguments = [BUDGET, "--eval-data", text, "sparsity.per_layer=true"]
    report = run_study(out, *arguments)

    configs = {path.name.split("-")[0]: RunFolder(path).config() for path in out.glob("runs/*")}
    assert {
        arm: (config.model.ffn, config.model.intermediate_size, config.optim.name)
        for arm, config in configs.items()
    } == {
        "dense": ("silu", 256, "muon"),
        "narrow": ("silu", 128, "muon"),
        "adamw": ("sparse", 256, "adamw"),
        "sparse": ("sparse", 256, "muon"),
    }
    assert configs["sparse"].sparsity.per_layer
    assert not configs["adamw"].sparsity.per_layer
    assert {config.train.steps for config in configs.values()} == {4}

    rows = {row["arm"]: row for row in report["rows"]}
    # A study scores in fp32, whereas `eval` defaults to bf16 on a GPU.
    scoring = ["--data", text, "--seq-len=16", "--dtype=fp32"]
    scored = invoke("eval", configs["sparse"].run.dir, *scoring)
    assert rows["sparse"]["loss"] == pytest.approx(scored["loss"])
    assert rows["sparse"]["against_dense"] == rows["sparse"]["loss"] / rows["dense"]["loss"] - 1
    last_row = RunFolder(configs["sparse"].run.dir).rows()[-1]
    assert rows["sparse"]["most_nonzeros"] == last_row["nonzeros/layer_00"]
    assert (out / "quality.png").read_bytes().startswith(b"\x89PNG")

    # The results alone are enough to go on.
    shutil.rmtree(out / "runs")
    monkeypatch.setattr(study, "train", lambda config: pytest.fail("A run was trained again."))
    assert run_study(out, *arguments) == report
    # A dense arm does not depend on the recipe, but the sparse one does.
    assert run_study(out, *arguments, "sparsity.target=8", "--arm=dense") == report
    with pytest.raises(UserError, match=r"arm sparse .* sparsity\.target"):
        run_study(out, *arguments, "sparsity.target=8")
    text.write_text("Another text.")
    with pytest.raises(UserError, match=r"held out\.txt"):
        run_study(out, *arguments)


def test_a_rate_that_diverges_is_recorded_and_the_study_goes_on(tmp_path):
    report = run_study(tmp_path, BUDGET, "--arm=dense optim.name=adamw", "--lr=1e30", "--lr=3e-3")
    good, diverged = report["rows"]
    assert (diverged["lr"], diverged["diverged"]) == (1e30, 1)
    assert "loss" not in diverged
    last_row = RunFolder(tmp_path / "runs" / "dense-512-lr0.003-seed0").rows()[-1]
    assert good["loss"] == last_row["val/loss"]


@pytest.mark.parametrize("lr", [1e4, 1e12])
def test_finite_weights_whose_loss_is_huge_or_nan_have_diverged(tmp_path, lr):
    arguments = ["--tokens=128", "--arm=dense", f"--lr={lr}", "optim.weight_decay=0"]
    (row,) = run_study(tmp_path, *arguments, "--eval-data", STORED.parent / "squares.txt")["rows"]
    assert row["diverged"] == 1


def test_a_started_run_is_continued_only_as_it_began(tmp_path):
    arguments = ["--tokens=128", "sparsity.revive=null", "--arm=sparse"]
    report = run_study(tmp_path, *arguments)
    (tmp_path / "sparse-128-lr0.003-seed0.json").unlink()
    for change, fact in [("train.precision=bf16", "precision"), ("data.max_tokens=90000", "text")]:
        with pytest.raises(UserError, match=rf"sparse-128.*{fact}"):
            run_study(tmp_path, "--arm=dense", *arguments, change)
    assert read_results(tmp_path) == []
    assert run_study(tmp_path, *arguments, "run.save_every=7") == report


def test_runs_that_share_a_device_are_not_timed(tmp_path, capfd):
    (row,) = run_study(tmp_path, BUDGET, "--arm=mine model.ffn=relu", "--jobs=2")["rows"]
    assert row["arm"] == "mine"
    assert row["loss"] > 0
    assert "seconds" not in row
    assert "GPU available" not in capfd.readouterr().err


def test_a_worker_ends_when_its_study_is_killed():
    program = (
        "import multiprocessing, sys\n"
        "multiprocessing.get_context('spawn').Process(target=exec, args=[sys.argv[1]]).start()"
    )
    command = [sys.executable, "-c", program, IDLE_WORKER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=STUDIES.parents[1]) as parent:
        worker_id = int(parent.stdout.readline())
        parent.kill()
        try:
            parent.communicate(timeout=30)  # The pipe closes only when the worker has ended.
        except subprocess.TimeoutExpired:
            os.kill(worker_id, signal.SIGKILL)
            pytest.fail("The worker outlived its parent.")


@pytest.mark.parametrize(
    ("failure", "reported"), [(SystemExit(130), SystemExit), (BrokenExecutor(), UserError)]
)
def test_no_further_run_starts_once_one_is_stopped(tmp_path, monkeypatch, failure, reported):
    started = []

    def stop(run, options):
        started.append(run.identity.arm)
        raise failure

    monkeypatch.setattr(study, "ProcessPoolExecutor", lambda jobs, *_: ThreadPoolExecutor(jobs))
    monkeypatch.setattr(study, "_train_one", stop)
    with pytest.raises(reported):
        study.bench_quality(
            TINY[0],
            TINY[1:],
            study.StudyOptions(
                out=tmp_path,
                arms=[],
                tokens=["512"],
                rates=[],
                seeds=[],
                eval_data=[],
                narrow_share=0.5,
                jobs=2,
                report_only=False,
            ),
        )
    assert sorted(started) == ["dense", "narrow"]


@pytest.mark.parametrize(
    ("argument", "fact"),
    [
        ("--tokens=many", "'many'"),
        ("--tokens=100", "one step of 128"),
        ("--arm=dens", "dense"),
        ("--arm=../up optim.lr=1", r"\.\./up"),
        ("--arm=mine optim.rate=1", r"optim\.rate"),
        ("--arm=mine 'optim", "--arm"),
        ("--narrow=2", "--narrow"),
        ("--lr=-1", r"optim\.lr"),
        ("--eval-data=missing.txt", r"missing\.txt"),
        ("model.ffn=silu", r"model\.ffn"),
        ("train.devices=2", r"train\.devices"),
        ("run.branch_from=parent", r"run\.branch_from must be null"),
        ("--arm=mine model.config=missing.json", r"missing\.json"),
        ("--arm=mine train.validation_sequences=2", r"validation_sequences.*--eval-data"),
        ("--report-only", "no result"),
    ],
)
def test_mistakes_are_refused_before_any_run(tmp_path, no_training, argument, fact):
    with pytest.raises(UserError, match=fact):
        run_study(tmp_path, "--arm=narrow", argument)


def test_zero_for_another_device_is_refused_before_any_run(tmp_path, no_training, monkeypatch):
    deepspeed = pytest.importorskip("deepspeed")
    monkeypatch.setattr(deepspeed.get_accelerator(), "device_name", lambda: "cuda")
    with pytest.raises(UserError, match="DS_ACCELERATOR=cpu"):
        run_study(tmp_path, "--arm=narrow", "--arm=mine train.strategy=zero2 train.accelerator=cpu")


@pytest.mark.parametrize("rival", ["dense", "narrow", "adamw"])
def test_time_to_a_loss_is_interpolated_between_whole_runs_at_their_best_rate(rival):
    comparison = ArmComparison(
        [
            result(rival, 100, 3.1, 90.0, seed=0),
            result(rival, 100, 2.9, 110.0, seed=1),
            result(rival, 100, 3.5, 100.0, lr=1e-2),
            result("sparse", 100, 3.1, 40.0),
            result("sparse", 400, 2.9, 160.0),
            result("sparse", 400, None, None, lr=1e-2),
        ]
    )
    # A loss of 3.0 lies halfway, which in log tokens is 200 tokens and 80 seconds.
    assert comparison.speedups() == {f"sparse_speedup_to_{rival}_at_100": pytest.approx(100 / 80)}


@pytest.mark.parametrize(
    "longer",
    [
        result("sparse", 400, 3.01, 160.0),
        result("sparse", 400, 2.9, None),
        result("sparse", 400, 2.9, 160.0, device="H200"),
    ],
)
def test_no_speed_is_extrapolated_or_taken_from_another_device(longer):
    runs = [result("dense", 100, 3.0, 100.0), result("sparse", 100, 3.1, 40.0), longer]
    assert ArmComparison(runs).speedups() == {}


@pytest.mark.parametrize("device", ["H100", "H200"])
def test_the_table_says_where_each_row_was_timed_if_that_differs(device):
    runs = [result("dense", 100, 3.0, 100.0), result("sparse", 100, 3.1, 40.0, device=device)]
    columns, _ = ArmComparison(runs).table()
    assert ("device" in columns) == (device == "H200")


def test_a_report_neither_needs_nor_names_the_machine_that_prints_it(tmp_path):
    out = shutil.copytree(STUDIES / "wide", tmp_path / "study")
    report = run_study(out, "--report-only", "train.accelerator=gpu")
    assert "H100" in report["device"]
    assert "torch" not in report


def test_a_second_copy_of_a_result_is_no_second_seed(tmp_path):
    for name in ("dense-5k-lr0.003-seed0.json", "dense-5k-lr0.003-seed0 (1).json"):
        shutil.copy(STORED / "dense-5k-lr0.003-seed0.json", tmp_path / name)
    with pytest.raises(UserError, match=r"seed0 \(1\)\.json"):
        read_results(tmp_path)


def test_compiling_is_left_out_of_the_time_but_the_dense_start_is_not():
    speeds = [1, 100, 100, 100, 100, 100, 100, 200, 200, 200, 2, 200, 200, 200]
    rows = [
        {"tokens": 200 * number, "throughput/tokens_per_s": speed}
        for number, speed in enumerate(speeds, 1)
    ]
    assert elapsed_seconds(rows)[-1] == pytest.approx(7 * 2 + 7 * 1, abs=1)
    assert elapsed_seconds(rows)[6] == 7 * 2


def test_stored_results_open_and_a_damaged_one_is_named(tmp_path, no_training):
    out = shutil.copytree(STORED, tmp_path / "study")
    report = run_study(out, "--report-only")
    assert [round(row["loss"], 3) for row in report["rows"]] == [5.911, 5.905, 5.572, 5.568]
    assert "sparse_speedup_to_dense_at_10k" in report

    file = out / "dense-5k-lr0.003-seed0.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"seconds": "long"}))
    with pytest.raises(UserError, match=r"dense-5k.*seconds"):
        read_results(out)


@pytest.mark.parametrize(
    ("folder", "preset", "narrow_share", "overrides"),
    [
        ("small", "study-small", 0.45, []),
        ("wide", "study-wide", 0.32, []),
        ("wide-fp8", "study-wide", 0.32, ["train.fp8=true"]),
    ],
)
def test_the_published_runs_of_the_built_in_arms_are_those_of_the_preset(
    folder, preset, narrow_share, overrides
):
    published = read_results(STUDIES / folder)
    arms = study._built_in_arms(load_config(preset, []), narrow_share)
    built_in = [result for result in published if result.arm in arms]
    assert built_in
    for result in built_in:
        config = load_config(preset, [*overrides, *arms[result.arm]])
        assert result.settings == study._settings(config)


def test_the_dense_arms_get_the_qk_norm_of_the_sparse_one():
    arms = study._built_in_arms(load_config("study-wide", []), 0.32)
    with_it = [arm for arm, keys in arms.items() if load_config("study-wide", keys).model.qk_norm]
    assert with_it == ["dense", "narrow", "sparse"]

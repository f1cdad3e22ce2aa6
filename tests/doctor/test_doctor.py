"""`sparsetrain doctor`. Without a GPU, its kernels run in Triton's interpreter or compiled for the CPU."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulated import gpu as emulation
from typer.testing import CliRunner

from sparsetrain import UserError, ops
from sparsetrain.cli.main import app
from sparsetrain.common import devices
from sparsetrain.doctor import apart, examine, machine
from sparsetrain.doctor.checks import CHECKS, CUDA, HOPPER, TORCH, TRITON
from sparsetrain.doctor.verdict import judge
from sparsetrain.kernels import cuda

pytest.importorskip("triton")

from sparsetrain.kernels import tiling
from sparsetrain.kernels.gram import jobs, norms

ROOT, CPU = Path(__file__).parents[2], torch.device("cpu")
without_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the command itself runs these on a GPU"
)


def each_check(*paths):
    chosen = [check for check in CHECKS if check.path in paths]
    return pytest.mark.parametrize("check", chosen, ids=[check.name for check in chosen])


def find(name, path):
    return next(check for check in CHECKS if (check.name, check.path) == (name, path))


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


def assert_passes_with_room(verdict):
    assert verdict.status == "ok", verdict.reason
    assert verdict.error <= verdict.limit / 2


def test_every_kernel_is_in_a_check():
    triton = "".join(file.read_text() for file in (ROOT / "sparsetrain/kernels").rglob("*.py"))
    kernels = set(re.findall(r"^def (\w+_kernel)\(", triton, re.MULTILINE))
    for file in (ROOT / "csrc").glob("*.cu"):
        names = re.findall(r"__global__.*? (\w+)_hopper\(", file.read_text())
        kernels |= {name if name == file.stem else f"{file.stem}.{name}" for name in names}
    assert {kernel for check in CHECKS for kernel in check.kernels.split()} == kernels


def test_a_cpu_checks_plain_torch_and_says_why_no_kernel_runs():
    done = doctor("--device", "cpu", "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["correct"]) == (0, True)
    assert {(row["path"] == TORCH, row["status"], row["reason"]) for row in found["rows"]} == {
        (True, "ok", None),
        (False, "cannot run", "the kernels need an NVIDIA GPU"),
    }
    assert not [fact for fact in found["machine"].values() if fact.startswith("not usable")]


@without_gpu
@each_check(TRITON)
def test_tritons_kernels_pass_on_hopper_too(check, kernel_device, monkeypatch):
    monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    monkeypatch.setattr(tiling, "tuning", lambda _: tiling.HOPPER)
    monkeypatch.setattr(norms, "_DEPTH_PER_PROGRAM", 256)
    if check.name == "gram":
        monkeypatch.setattr(tiling, "sm_count", lambda _: 132)
    assert_passes_with_room(
        judge(check, CPU, torch.float16)
    )  # the interpreter multiplies bf16 wrongly
    assert cuda.is_hopper(CPU)


def split_triangle(x, table, out, pieces, *_, **__):
    """gram_triangle.cu, for a case whose tiles are all split."""
    side = pieces.shape[1]
    x = torch.nn.functional.pad(x[0].float(), (0, side))
    for _, row, column, first, end, slot in table.tolist():
        assert slot >= 0
        tokens = x[len(x) * first // jobs.WHOLE : len(x) * end // jobs.WHOLE]
        pieces[slot] = tokens[:, row : row + side].T @ tokens[:, column : column + side]


@without_gpu
@each_check(HOPPER, CUDA)
def test_the_kernels_of_csrc_pass(check, kernel_device, csrc_device, monkeypatch):
    monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    monkeypatch.setattr(cuda, "shared_limit", lambda _: 227 * 1024)
    monkeypatch.setattr(tiling, "sm_count", lambda _: 132)
    monkeypatch.setattr(emulation, "gram_triangle", split_triangle, raising=False)
    assert_passes_with_room(judge(check, CPU, torch.bfloat16))


def test_a_right_result_from_a_fallback_does_not_pass():
    verdict = judge(find("spmm", CUDA), CPU, torch.bfloat16)
    assert (verdict.status, verdict.reason) == (
        "failed",
        "another path ran in place of spmm, spmm.add_slots",
    )
    assert verdict.error < verdict.limit


def test_wrong_and_failing_checks_are_named_and_stop_no_other(monkeypatch):
    gram, spmm = ops.gram, ops.spmm
    monkeypatch.setattr(ops, "gram", lambda *given, **more: gram(*given, **more) * 1.001)
    monkeypatch.setattr(ops, "spmm", lambda *given, **more: spmm(*given, **more) * torch.nan)
    monkeypatch.setattr(ops, "matmul", lambda *_, **__: 1 / 0)
    done = doctor("--device", "cpu")
    assert (done.exit_code, str(done.exception)) == (1, f"4 of {len(CHECKS)} checks did not pass.")
    assert (
        "gram (plain torch), wrong: the error in XᵀX is 1.0e-03, and the limit is 2.0e-05"
        in done.stdout
    )
    assert "spmm (plain torch), wrong: the error in y is nan" in done.stdout
    assert "Strassen (plain torch), failed: ZeroDivisionError" in done.stdout
    assert "Cannot run: the kernels need an NVIDIA GPU" in done.stdout
    assert done.stdout.endswith("7 ok, 15 cannot run, 3 wrong, 1 failed\n")
    assert (
        json.loads(doctor("--device", "cpu", "--json").stdout, parse_constant=pytest.fail)[
            "correct"
        ]
        is False
    )


@pytest.mark.parametrize(
    ("capability", "compiler", "reasons"),
    [
        ((9, 0), None, {}),
        ((8, 6), None, {HOPPER: "the kernels need a Hopper GPU"}),
        ((9, 0), "no libnvrtc", dict.fromkeys((HOPPER, CUDA), "NVRTC does not load (no libnvrtc)")),
        (
            (7, 5),
            None,
            dict.fromkeys((HOPPER, CUDA, TRITON), "the kernels need an Ampere or newer GPU"),
        ),
    ],
)
def test_each_gpu_runs_what_it_can(capability, compiler, reasons, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(
        devices, "triton_unsupported_reason", devices.triton_unsupported_reason.__wrapped__
    )
    monkeypatch.setattr(cuda, "is_hopper", cuda.is_hopper.__wrapped__)
    monkeypatch.setattr(cuda, "why_no_compiler", lambda: compiler)
    for name in ("judge", "judge_apart"):
        monkeypatch.setattr(
            examine, name, lambda check, device, _, name=name: f"{name} on {device}"
        )
    for check, verdict in zip(
        CHECKS, examine.examine(torch.device("cuda", 1), torch.bfloat16, 2), strict=True
    ):
        if check.path in reasons:
            assert (verdict.status, verdict.reason) == ("cannot run", reasons[check.path])
        else:
            assert verdict == ("judge on cpu" if check.path == TORCH else "judge_apart on cuda:1")


def test_a_verdict_comes_back_from_its_program(monkeypatch, capsys):
    def run_here(command, **_):  # a new process would spend seconds on importing torch
        module, *arguments = command[command.index("-m") + 1 :]
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        monkeypatch.delitem(sys.modules, module)
        runpy.run_module(module, run_name="__main__")
        return subprocess.CompletedProcess(
            command, 0, f"chatter\n{capsys.readouterr().out}more\n", ""
        )

    monkeypatch.setattr(subprocess, "run", run_here)
    verdict = apart.judge_apart(find("gram", TORCH), CPU, torch.bfloat16)
    assert (verdict.name, verdict.path, verdict.status) == ("gram", TORCH, "ok")


@pytest.mark.parametrize(
    ("program", "seconds", "reason"),
    [
        ("raise SystemExit('no driver')", 60, "its process died (status 1). no driver"),
        ("import signal; signal.raise_signal(signal.SIGKILL)", 60, "its process died (Killed)."),
        ("import time; time.sleep(60)", 0.1, "it did not end within 0.1 s"),
    ],
)
def test_a_process_that_dies_or_hangs_is_a_failed_check(program, seconds, reason, monkeypatch):
    monkeypatch.setattr(apart, "_PROGRAM", (sys.executable, "-c", program))
    monkeypatch.setattr(apart, "_MOST_SECONDS", seconds)
    verdict = apart.judge_apart(CHECKS[0], CPU, torch.bfloat16)
    assert (verdict.status, verdict.reason) == ("failed", reason)


def test_a_damaged_atlas_and_an_unwritable_cache_are_named_and_left_alone(tmp_path, monkeypatch):
    (file := tmp_path / "atlas.json").write_text("{")
    monkeypatch.setenv("SPARSETRAIN_ATLAS", str(file))
    monkeypatch.setenv("SPARSETRAIN_CACHE", str(file / "cache"))
    facts = machine.describe(CPU)
    assert facts["atlas"].startswith(f"not usable: {file} is not JSON, or is damaged")
    assert facts["cache"].startswith("not usable: Cannot create files in")
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("arguments", [("--dtype", "fp32"), ("--device", "cuda:99")])
def test_a_bad_option_is_refused(arguments):
    with pytest.raises(UserError, match=arguments[0]):
        raise doctor(*arguments).exception


@pytest.mark.gpu
def test_every_kernel_that_can_run_on_this_gpu_passes():
    done, hopper = doctor("--json"), torch.cuda.get_device_capability() == (9, 0)
    rows = json.loads(done.stdout)["rows"]
    wanted = ["ok" if hopper or check.path != HOPPER else "cannot run" for check in CHECKS]
    assert [row["status"] for row in rows] == wanted, [row for row in rows if row["reason"]]
    assert done.exit_code == 0

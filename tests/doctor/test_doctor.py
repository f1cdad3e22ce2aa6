"""`sparsetrain doctor`.

Without a GPU, the Triton kernels run in Triton's interpreter, and the CUDA kernels are emulated.
"""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from sparsetrain import UserError, ops
from sparsetrain.cli.main import app
from sparsetrain.common import devices
from sparsetrain.doctor import runner
from sparsetrain.doctor.checks import CHECKS, CUDA, HOPPER, TORCH, TRITON
from sparsetrain.doctor.machine import describe_machine
from sparsetrain.kernels import cuda

pytest.importorskip("triton")

from sparsetrain.kernels import tiling
from sparsetrain.kernels.gram import norms

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
without_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the command itself runs these on a GPU"
)


def parametrize_checks(*backends):
    checks = [check for check in CHECKS if check.backend in backends]
    return pytest.mark.parametrize("check", checks, ids=[check.name for check in checks])


def find_check(name, backend):
    return next(check for check in CHECKS if (check.name, check.backend) == (name, backend))


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


def assert_passes_with_margin(result):
    assert result.status == "ok", result.reason
    assert result.error <= result.limit / 2


def test_every_kernel_is_in_a_check():
    kernels = set()
    for file in (ROOT / "sparsetrain/kernels").rglob("*.py"):
        kernels |= set(re.findall(r"^def (\w+_kernel)\(", file.read_text(), re.MULTILINE))
    for file in (ROOT / "csrc").glob("*.cu"):
        names = re.findall(r"__global__[^{;]*?\s(\w+)_hopper\(", file.read_text())
        kernels |= {name if name == file.stem else f"{file.stem}.{name}" for name in names}
    assert {kernel for check in CHECKS for kernel in check.kernels} == kernels


def test_a_cpu_checks_the_reference_backends_and_says_why_no_kernel_runs():
    invocation = doctor("--device", "cpu", "--json")
    report = json.loads(invocation.stdout)
    assert invocation.exit_code == 0
    assert report["correct"]
    assert len(report["rows"]) == len(CHECKS)
    for row in report["rows"]:
        if row["path"] == TORCH:
            assert (row["status"], row["reason"]) == ("ok", None)
        else:
            assert row["status"] == "cannot run"
            assert "NVIDIA GPU" in row["reason"]
    assert not [line for line in report["machine"].values() if line.startswith("not usable")]


@without_gpu
@parametrize_checks(TRITON)
def test_the_triton_kernels_pass_on_hopper_too(check, kernel_device, monkeypatch):
    monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    monkeypatch.setattr(tiling, "tuning", lambda _: tiling.HOPPER)
    monkeypatch.setattr(norms, "_K_PER_SPLIT", 256)
    if check.name == "gram":
        monkeypatch.setattr(tiling, "sm_count", lambda _: 132)
    # This uses fp16 because the interpreter multiplies bf16 wrongly.
    assert_passes_with_margin(runner.run_check(check, CPU, torch.float16))
    assert cuda.is_hopper(CPU)


@without_gpu
@parametrize_checks(HOPPER, CUDA)
def test_the_cuda_kernels_pass(check, kernel_device, csrc_device, monkeypatch):
    monkeypatch.setattr("sparsetrain.ops.packed.kernel_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    monkeypatch.setattr(cuda, "shared_limit", lambda _: 227 * 1024)
    monkeypatch.setattr(tiling, "sm_count", lambda _: 132)
    assert_passes_with_margin(runner.run_check(check, CPU, torch.bfloat16))


def test_a_correct_result_from_a_fallback_does_not_pass():
    result = runner.run_check(find_check("spmm", CUDA), CPU, torch.bfloat16)
    assert result.status == "failed"
    assert result.reason.endswith(" spmm, spmm.add_slots")
    assert result.error < result.limit


def test_wrong_and_failing_checks_are_named_and_stop_no_other(monkeypatch):
    gram = ops.gram
    spmm = ops.spmm
    monkeypatch.setattr(ops, "gram", lambda *args, **kwargs: gram(*args, **kwargs) * 1.001)
    monkeypatch.setattr(ops, "spmm", lambda *args, **kwargs: spmm(*args, **kwargs) * torch.nan)
    monkeypatch.setattr(ops, "matmul", lambda *_, **__: 1 / 0)

    invocation = doctor("--device", "cpu")
    output = invocation.stdout
    assert invocation.exit_code == 1
    assert f"4 of {len(CHECKS)} checks" in str(invocation.exception)
    assert re.search(r"gram \(plain torch\), wrong: .*XᵀX.*1\.0e-03.*2\.0e-05", output)
    assert re.search(r"spmm \(plain torch\), wrong: .* y .*nan", output)
    assert "Strassen (plain torch), failed: ZeroDivisionError" in output
    assert re.search("Cannot run: .*NVIDIA GPU", output)
    totals = re.search(r"(\d+) ok, (\d+) cannot run, 3 wrong, 1 failed\n$", output)
    assert sum(map(int, totals.groups())) == len(CHECKS) - 4

    # The JSON must be valid, and so must not hold NaN.
    report = json.loads(doctor("--device", "cpu", "--json").stdout, parse_constant=pytest.fail)
    assert report["correct"] is False


@pytest.mark.parametrize(
    ("capability", "compiler_error", "reasons"),
    [
        ((9, 0), None, {}),
        ((8, 6), None, {HOPPER: "Hopper GPU"}),
        ((9, 0), "no libnvrtc", dict.fromkeys((HOPPER, CUDA), "NVRTC.*no libnvrtc")),
        ((7, 5), None, dict.fromkeys((HOPPER, CUDA, TRITON), "Ampere")),
    ],
)
def test_each_gpu_runs_what_it_can(capability, compiler_error, reasons, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    # Bypass the caches of these two functions.
    monkeypatch.setattr(
        devices, "triton_unsupported_reason", devices.triton_unsupported_reason.__wrapped__
    )
    monkeypatch.setattr(cuda, "is_hopper", cuda.is_hopper.__wrapped__)
    monkeypatch.setattr(cuda, "compiler_unsupported_reason", lambda: compiler_error)
    monkeypatch.setattr(runner, "run_check", lambda check, device, _: f"in process on {device}")
    monkeypatch.setattr(
        runner, "run_check_in_subprocess", lambda check, device, _: f"in a subprocess on {device}"
    )

    results = runner.run_all_checks(torch.device("cuda", 1), torch.bfloat16, jobs=2)
    for check, result in zip(CHECKS, results, strict=True):
        if check.backend in reasons:
            assert result.status == "cannot run"
            assert re.search(reasons[check.backend], result.reason)
        elif check.needs_fp8 and capability < (8, 9):
            assert "FP8 needs" in result.reason
        elif check.backend == TORCH:
            assert result == "in process on cpu"
        else:
            assert result == "in a subprocess on cuda:1"


def test_a_result_comes_back_from_its_subprocess(monkeypatch, capsys):
    def run_in_this_process(command, **_):
        """Stand in for `subprocess.run`, since a new process takes seconds to import torch."""
        module, *arguments = command[command.index("-m") + 1 :]
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        monkeypatch.delitem(sys.modules, module)
        runpy.run_module(module, run_name="__main__")
        stdout = f"a library's output\n{capsys.readouterr().out}more output\n"
        return subprocess.CompletedProcess(command, 0, stdout, "")

    monkeypatch.setattr(subprocess, "run", run_in_this_process)
    result = runner.run_check_in_subprocess(find_check("gram", TORCH), CPU, torch.bfloat16)
    assert (result.name, result.path, result.status) == ("gram", TORCH, "ok")


@pytest.mark.parametrize(
    ("program", "timeout", "reason"),
    [
        ("raise SystemExit('no driver')", 60, r"\(status 1\).*no driver$"),
        ("import signal; signal.raise_signal(signal.SIGKILL)", 60, r"\(Killed\)\.$"),
        ("import time; time.sleep(60)", 0.1, r"within 0\.1 s"),
    ],
)
def test_a_subprocess_that_dies_or_hangs_is_a_failed_check(program, timeout, reason, monkeypatch):
    monkeypatch.setattr(runner, "_SUBPROCESS_COMMAND", (sys.executable, "-c", program))
    monkeypatch.setattr(runner, "_TIMEOUT_SECONDS", timeout)
    result = runner.run_check_in_subprocess(CHECKS[0], CPU, torch.bfloat16)
    assert result.status == "failed"
    assert re.search(reason, result.reason)


def test_a_damaged_atlas_and_an_unwritable_cache_are_named_and_left_alone(tmp_path, monkeypatch):
    file = tmp_path / "atlas.json"
    file.write_text("{")
    monkeypatch.setenv("SPARSETRAIN_ATLAS", str(file))
    monkeypatch.setenv("SPARSETRAIN_CACHE", str(file / "cache"))
    machine = describe_machine(CPU)
    assert re.match(rf"not usable: .*{re.escape(str(file))}.*JSON", machine["atlas"])
    assert re.match(rf"not usable: .*{re.escape(str(file / 'cache'))}", machine["cache"])
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(("option", "value"), [("--dtype", "fp32"), ("--device", "cuda:99")])
def test_a_bad_option_is_refused(option, value):
    with pytest.raises(UserError, match=option):
        raise doctor(option, value).exception


@pytest.mark.gpu
def test_every_kernel_that_can_run_on_this_gpu_passes():
    invocation = doctor("--json")
    rows = json.loads(invocation.stdout)["rows"]
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    expected = ["ok" if is_hopper or check.backend != HOPPER else "cannot run" for check in CHECKS]
    assert [row["status"] for row in rows] == expected, [row for row in rows if row["reason"]]
    assert invocation.exit_code == 0

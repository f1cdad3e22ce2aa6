"""Run one check in a process of its own: a kernel that faults spoils its process's CUDA context, and one may hang."""

import dataclasses
import json
import os
import signal
import subprocess
import sys

import torch

from sparsetrain.doctor.checks import CHECKS, Check
from sparsetrain.doctor.verdict import FAILED, Verdict, judge

_MOST_SECONDS = 300
_PROGRAM = (sys.executable, "-P", "-m", "sparsetrain.doctor.apart")
_MARK = "verdict: "  # libraries print too


def judge_apart(check: Check, device: torch.device, dtype: torch.dtype) -> Verdict:
    command = [*_PROGRAM, str(CHECKS.index(check)), str(device), str(dtype).removeprefix("torch.")]
    # The very modules of this process, and one thread, since several checks run at once.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, errors="replace", timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Verdict(check.name, check.path, FAILED, f"it did not end within {_MOST_SECONDS} s")
    except OSError as error:
        return Verdict(check.name, check.path, FAILED, f"its process did not start: {error}")
    if _MARK in done.stdout:
        return Verdict(**json.loads(done.stdout.partition(_MARK)[2].partition("\n")[0]))
    how = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
    last_words = done.stderr.strip().rpartition("\n")[2]
    return Verdict(
        check.name, check.path, FAILED, f"its process died ({how}). {last_words}".strip()
    )


def _answer(index: str, device: str, dtype: str) -> None:
    verdict = judge(CHECKS[int(index)], torch.device(device), getattr(torch, dtype))
    print(_MARK + json.dumps(dataclasses.asdict(verdict)), flush=True)


if __name__ == "__main__":
    _answer(*sys.argv[1:])

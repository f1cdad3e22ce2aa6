"""Run every check that can run, and show the verdicts."""

import dataclasses
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

from sparsetrain.common.console import print_table, progress
from sparsetrain.common.errors import UserError, first_line
from sparsetrain.doctor.apart import judge_apart
from sparsetrain.doctor.checks import CHECKS, TORCH, Check
from sparsetrain.doctor.verdict import CANNOT_RUN, FAILED, OK, WRONG, Verdict, judge

_COLUMNS = {
    "name": ("check", "{}"),
    "path": ("path", "{}"),
    "error": ("error", "{:.1e}"),
    "limit": ("limit", "{:.1e}"),
    "status": ("result", "{}"),
}


def _verdict_without_running(check: Check, device: torch.device) -> Verdict | None:
    try:
        why = check.obstacle(device)
    except Exception as error:  # a broken library raises anything
        return Verdict(
            check.name, check.path, FAILED, f"{type(error).__name__}: {first_line(error)}"
        )
    return Verdict(check.name, check.path, CANNOT_RUN, why) if why else None


def examine(device: torch.device, dtype: torch.dtype, jobs: int) -> list[Verdict]:
    """Kernels run on `device`, in `jobs` processes at a time. The plain-torch paths run here, on the CPU."""
    verdicts = {
        check: verdict for check in CHECKS if (verdict := _verdict_without_running(check, device))
    }
    runnable, pool = [check for check in CHECKS if check not in verdicts], ThreadPoolExecutor(jobs)
    try:
        apart = {
            check: pool.submit(judge_apart, check, device, dtype)
            for check in runnable
            if check.path != TORCH
        }
        with progress("Checking", len(runnable)) as bar:
            for done, check in enumerate(sorted(runnable, key=apart.__contains__)):
                bar.update(done, check.name)
                verdicts[check] = (
                    apart[check].result()
                    if check in apart
                    else judge(check, torch.device("cpu"), dtype)
                )
    finally:
        pool.shutdown(cancel_futures=True)
    return [verdicts[check] for check in CHECKS]


def show(machine: dict[str, str], verdicts: list[Verdict], as_json: bool) -> None:
    """Print everything, and then raise if a check was wrong or failed."""
    rows = [dataclasses.asdict(verdict) for verdict in verdicts]
    bad = [verdict for verdict in verdicts if verdict.status in (WRONG, FAILED)]
    if as_json:
        print(json.dumps({"machine": machine, "rows": rows, "correct": not bad}, indent=2))
    else:
        print("\n".join(f"{name:<14}{fact}" for name, fact in machine.items()))
        print_table(_COLUMNS, rows)
        unable = [verdict for verdict in verdicts if verdict.status == CANNOT_RUN]
        for reason in dict.fromkeys(verdict.reason for verdict in unable):
            names = [
                f"{verdict.name} ({verdict.path})" for verdict in unable if verdict.reason == reason
            ]
            which = "" if len(names) == len(unable) else f" {', '.join(names)}"
            print(f"Cannot run{which}: {reason}")
        for verdict in bad:
            print(f"{verdict.name} ({verdict.path}), {verdict.status}: {verdict.reason}")
        counts = Counter(verdict.status for verdict in verdicts)
        print(
            ", ".join(
                f"{counts[status]} {status}"
                for status in (OK, CANNOT_RUN, WRONG, FAILED)
                if counts[status]
            )
        )
    if bad:
        raise UserError(f"{len(bad)} of {len(verdicts)} checks did not pass.")

"""The `sparsetrain doctor` command."""

import os
from typing import Annotated

import typer

from sparsetrain.cli.options import AsJson, Device, parse_dtype
from sparsetrain.common.errors import UserError

_MAX_DEFAULT_JOBS = 8


def _default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return min(cores, _MAX_DEFAULT_JOBS)


def doctor(
    device: Device = "auto",
    dtype: Annotated[
        str, typer.Option(help="The dtype of the low-precision kernels: bf16 or fp16.")
    ] = "bf16",
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many checks run at once. "
            f"[default: one for each CPU core, up to {_MAX_DEFAULT_JOBS}]",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the kernels on this machine.

    Says which kernels can run here, and compares the results of each with an fp64 reference.
    """
    dtype = parse_dtype(dtype) or "bf16"
    if dtype not in ("bf16", "fp16"):
        raise UserError(f"--dtype must be bf16 or fp16, not {dtype!r}.")

    from sparsetrain.common.devices import choose_device, choose_dtype
    from sparsetrain.doctor.machine import describe_machine
    from sparsetrain.doctor.runner import run_all_checks, show_results

    torch_device = choose_device(device)
    machine = describe_machine(torch_device)
    torch_dtype = choose_dtype(dtype, torch_device)
    results = run_all_checks(torch_device, torch_dtype, jobs or _default_jobs())
    show_results(machine, results, as_json)

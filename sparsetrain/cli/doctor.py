"""`sparsetrain doctor`."""

import os
from typing import Annotated

import typer

from sparsetrain.cli.options import AsJson, Device, given_dtype
from sparsetrain.common.errors import UserError

_MOST_JOBS = 8

Jobs = Annotated[
    int | None,
    typer.Option(min=1, help=f"Checks at a time. [default: one a core, up to {_MOST_JOBS}]"),
]


def doctor(
    device: Device = "auto",
    dtype: Annotated[str, typer.Option(help="Of the 16-bit kernels: bf16 or fp16.")] = "bf16",
    jobs: Jobs = None,
    as_json: AsJson = False,
) -> None:
    """Say which kernels can run on this machine, and check each against its reference."""
    dtype = given_dtype(dtype) or "bf16"
    if dtype not in ("bf16", "fp16"):
        raise UserError(f"--dtype must be bf16 or fp16, not {dtype!r}.")
    from sparsetrain.common.devices import choose_device, choose_dtype
    from sparsetrain.doctor import examine, machine

    place = choose_device(device)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    facts = machine.describe(place)
    examine.show(
        facts,
        examine.examine(place, choose_dtype(dtype, place), jobs or min(cores, _MOST_JOBS)),
        as_json,
    )

"""`sparsetrain probe`: measure each path on this machine, and store that in the user's atlas."""

from collections.abc import Sequence

import torch

from sparsetrain.atlas.records import AtlasRecord, OpProblem
from sparsetrain.atlas.zones import add_measurements
from sparsetrain.bench.ops.common import check_problem
from sparsetrain.bench.ops.ffn import probe_ffn
from sparsetrain.bench.ops.gram import probe_gram
from sparsetrain.bench.ops.matmul import probe_matmul
from sparsetrain.bench.ops.spmm import probe_spmm
from sparsetrain.common.console import progress


def default_problems(device: torch.device, dtype: str) -> list[OpProblem]:
    """Return the square GEMMs and the Gram matrices that are probed if no size is given."""
    sides = (4096, 8192, 16384) if device.type == "cuda" else (512, 1024)
    problems = [OpProblem("matmul", dtype, "nt", (side, side, side)) for side in sides]
    if dtype not in ("fp8", "int8"):
        problems += [OpProblem("gram", dtype, "tn", (side, max(sides))) for side in sides]
    return problems


def _probe_problem(problem: OpProblem, device: torch.device, seconds: float) -> list[AtlasRecord]:
    if problem.op == "matmul":
        return probe_matmul(problem, device, seconds)
    if problem.op == "gram":
        return probe_gram(problem, device, seconds)
    if problem.op == "spmm":
        return probe_spmm(problem, device, seconds)
    return probe_ffn(problem, device)


def run_probe(
    problems: Sequence[OpProblem], device: torch.device, seconds: float
) -> list[AtlasRecord]:
    """Measure `problems`, running each path for `seconds` in each round, and return the records.

    Each problem is stored as soon as it is measured, so an interrupted probe loses nothing.
    """
    for problem in problems:
        check_problem(problem, device)
    # If the atlas cannot be written, fail before any time is spent on measuring.
    add_measurements([])
    records = []
    with progress("Probing", len(problems)) as bar:
        for done, problem in enumerate(problems):
            bar.update(done, str(problem))
            new_records = _probe_problem(problem, device, seconds)
            add_measurements(new_records)
            records += new_records
    return records

"""`bench gram` and `probe --gram`: XᵀX beside cuBLAS, by the triangle, Strassen and TwELL."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from sparsetrain import ops
from sparsetrain.atlas.records import AtlasRecord, OpProblem, format_shape
from sparsetrain.atlas.synthetic_ffn import synthetic_inputs
from sparsetrain.atlas.zones import choose_path
from sparsetrain.bench.harness import BenchmarkReport, TableRow, geometric_means, used_columns
from sparsetrain.bench.ops.common import (
    DTYPES,
    ErrorFunction,
    check_dtype,
    make_gram_error,
    measure_paths,
    measure_speedups,
    random_operand,
    skip_if_out_of_memory,
)
from sparsetrain.bench.ops.ffn_inputs import read_masks
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.formats import TwELL
from sparsetrain.ops.dtypes import accumulator_dtype

# The default problems, each as a layout and (features, tokens).
_GPU_SIZES = [
    ("tn", (2048, 16384)),
    ("tn", (4096, 16384)),
    ("tn", (14336, 32768)),
    ("tn", (28672, 32768)),
    ("tn", (53248, 32768)),
    # The last two are Shampoo's factors of a 16384 × 53248 gradient.
    ("tn", (53248, 16384)),
    ("nt", (16384, 53248)),
]
# These lie on both sides of the limit for small inputs, each as matrices and (features, tokens).
_GPU_SMALL_SIZES = [
    (1, (256, 16384)),
    (1, (512, 16384)),
    (1, (1024, 16384)),
    (1, (1024, 32768)),
    (1, (2048, 2048)),
    (1, (4096, 2048)),
    (64, (256, 1024)),
    (16, (1024, 1024)),
    (64, (1024, 1024)),
    (16, (2048, 2048)),
]
_CPU_SIZES = [("tn", (1024, 1024)), ("nt", (1024, 1024))]
_MAX_STRASSEN_ERROR = 5e-4
_COLUMNS = {
    "input": ("features × tokens", "{}"),
    "stock_ms": ("stock ms", "{:.3g}"),
    "triangle": ("triangle", "{:.3f}×"),
    "strassen": ("with Strassen", "{:.3f}×"),
    "strassen_adds": ("Strassen adds", "{:.3f}×"),
    "twell": ("from TwELL", "{:.2f}×"),
    "chosen": ("auto path", "{}"),
    "auto": ("auto", "{:.3f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "triangle_error": ("triangle", "{:.1e}"),
    "strassen_error": ("Strassen", "{:.1e}"),
    "twell_error": ("TwELL", "{:.1e}"),
}


def _baseline_gram(x: Tensor) -> Tensor:
    """Return XᵀX in the accumulator dtype, by one full GEMM of stock PyTorch."""
    out_dtype = accumulator_dtype(x.dtype)
    if x.is_cuda and x.dtype != out_dtype:
        gemm = torch.mm if x.dim() == 2 else torch.bmm
        return gemm(x.mT, x, out_dtype=out_dtype)
    x = x.to(out_dtype)
    return x.mT @ x


def _is_accurate(path: str, error: float, stock_error: float) -> bool:
    if path == "strassen":
        return error < _MAX_STRASSEN_ERROR
    return error <= 2 * stock_error + 1e-7


def _triangular_paths(dtype: str) -> list[str]:
    """Return the paths that compute only the triangle, of which Strassen's needs bf16 or fp16."""
    return ["triangle", "strassen"] if dtype in ("bf16", "fp16") else ["triangle"]


def _random_input(problem: OpProblem, matrices: int, device: torch.device) -> Tensor:
    """Return [tokens, features] in the problem's layout, or a batch of several such matrices."""
    features, tokens = problem.shape
    torch.manual_seed(0)
    make = partial(
        random_operand, tokens, features, problem.layout[1], DTYPES[problem.dtype], device
    )
    if matrices == 1:
        return make()
    if problem.layout == "tn":
        return torch.stack([make() for _ in range(matrices)])
    return torch.stack([make().T for _ in range(matrices)]).mT


def _make_error(x: Tensor) -> ErrorFunction:
    """Return a function for the error of XᵀX. Of a batch, the first and last matrix are checked."""
    if x.dim() == 2:
        return make_gram_error(x)
    errors = {index: make_gram_error(x[index]) for index in (0, -1)}
    # Unlike Python's, torch's `max` passes NaN on.
    return lambda result: (
        torch.tensor([error(result[index]) for index, error in errors.items()]).max().item()
    )


def _chosen_path(problem: OpProblem, matrices: int, device: torch.device) -> str:
    return choose_path("gram", device, problem.dtype, problem.layout, problem.shape, matrices)


@skip_if_out_of_memory
def _measure_gram(
    problem: OpProblem,
    paths: Sequence[str],
    device: torch.device,
    seconds: float,
    matrices: int = 1,
) -> list[AtlasRecord]:
    """Check and time `paths` of `ops.gram` on a random dense input."""
    x = _random_input(problem, matrices, device)

    def is_accurate(path: str, error: float, stock_error: float) -> bool:
        path = _chosen_path(problem, matrices, device) if path == "auto" else path
        return _is_accurate(path, error, stock_error)

    return measure_paths(
        problem,
        device,
        seconds,
        stock=partial(_baseline_gram, x),
        paths={path: partial(ops.gram, x, path=path) for path in paths},
        error=_make_error(x),
        is_accurate=is_accurate,
    )


def probe_gram(problem: OpProblem, device: torch.device, seconds: float) -> list[AtlasRecord]:
    """Measure every path of `ops.gram` that the atlas chooses among."""
    return _measure_gram(problem, ["stock", *_triangular_paths(problem.dtype)], device, seconds)


def _dense_row(
    problem: OpProblem, matrices: int, paths: Sequence[str], device: torch.device, seconds: float
) -> TableRow:
    """Measure `paths` and the atlas's choice on a dense input."""
    batch = f"{matrices} of " if matrices > 1 else ""
    row: TableRow = {
        "input": batch + format_shape(problem.shape) + (", X Xᵀ" if problem.layout == "nt" else ""),
        "chosen": _chosen_path(problem, matrices, device),
        "accurate": True,
    }
    for record in _measure_gram(problem, [*paths, "auto"], device, seconds, matrices):
        row["stock_ms"] = record.stock_ms
        row["stock_error"] = record.stock_error
        row[record.path] = record.speedup
        row[f"{record.path}_error"] = record.error
        row["accurate"] &= record.accurate
    if "strassen" in row:
        row["strassen_adds"] = row["strassen"] / row["triangle"]
    return row


def _twell_row(name: str, mask: Tensor, dtype: torch.dtype, seconds: float) -> TableRow:
    """Measure XᵀX from TwELL, on random activations that are non-zero where `mask` is true."""
    tokens, neurons = mask.shape
    activations = (mask * torch.randn(mask.shape, device=mask.device)).to(dtype)
    stock = partial(_baseline_gram, activations)
    from_twell = partial(ops.gram, TwELL.from_dense(activations))
    error = make_gram_error(activations)
    (timing,) = measure_speedups(stock, [from_twell], mask.device, seconds)
    stock_error = error(stock())
    twell_error = error(from_twell())
    return {
        "input": f"{name}: {neurons} × {tokens}, {mask.sum().item() / tokens:.0f} non-zeros",
        "stock_ms": timing.stock_ms,
        "twell": timing.speedup,
        "stock_error": stock_error,
        "twell_error": twell_error,
        "accurate": _is_accurate("twell", twell_error, stock_error),
    }


def _synthetic_mask(device: torch.device) -> Tensor:
    """Return the firing mask that is measured by default."""
    if device.type == "cuda":
        inputs = synthetic_inputs(16384, 256, 5632, nonzeros=30, gated=False, device=device)
    else:
        inputs = synthetic_inputs(512, 64, 512, nonzeros=4, gated=False, device=device)
    return inputs.firing_mask()


def bench_gram(
    problems: Sequence[OpProblem],
    matrices: int,
    masks: Path | None,
    dtype: str,
    device: torch.device,
    seconds: float,
) -> BenchmarkReport:
    """Time and check XᵀX. Without problems or masks, use default sizes and synthetic firing.

    Args:
        problems: The dense inputs to measure.
        matrices: How many matrices of each problem's size a call takes.
        masks: An .npz file of firing masks, each of which is measured from TwELL.
        dtype: The short name of the inputs' dtype.
        device: The device to measure on.
        seconds: How long each path runs in each round.
    """
    if matrices > 1 and not problems:
        raise UserError("--batch needs a --size.")
    named_masks = list(read_masks(masks, None, device)) if masks else []
    check_dtype("gram", dtype, device)
    paths = _triangular_paths(dtype)
    cases = [(problem, matrices, paths) for problem in problems]
    if not problems and not masks:
        sizes = _GPU_SIZES if device.type == "cuda" else _CPU_SIZES
        small_sizes = _GPU_SMALL_SIZES if device.type == "cuda" else []
        # Strassen is left out of the small cases, where it is far too slow to be of interest.
        cases = [
            (OpProblem("gram", dtype, "tn", shape), count, ["triangle"])
            for count, shape in small_sizes
        ]
        cases += [(OpProblem("gram", dtype, layout, shape), 1, paths) for layout, shape in sizes]
        named_masks = [("synthetic", _synthetic_mask(device))]

    rows = []
    with progress("Measuring", len(cases)) as bar:
        for done, (problem, count, case_paths) in enumerate(cases):
            bar.update(done, str(problem))
            rows.append(_dense_row(problem, count, case_paths, device, seconds))
        for name, mask in named_masks:
            rows.append(_twell_row(name, mask, DTYPES[dtype], seconds))

    inaccurate = [row["input"] for row in rows if not row["accurate"]]
    return BenchmarkReport(
        device=device,
        setup={"dtype": dtype},
        columns=used_columns(_COLUMNS, rows),
        rows=rows,
        summary=geometric_means(rows, ["triangle", "strassen_adds", "auto", "twell"]),
        failure=f"too large an error at {inaccurate}" if inaccurate else None,
    )

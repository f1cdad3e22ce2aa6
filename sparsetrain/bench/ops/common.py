"""What the benchmarks of single ops share: input checks, random inputs, errors and timing.

There are two ways to time. A large GEMM runs back to back on the same operands (`measure_paths`).
A matmul of a few tokens is bound by memory, so it rotates over copies of its weight, which keeps
the weight out of L2 (`measure_rotating_speedups`).
"""

import contextlib
import functools
import logging
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from sparsetrain.atlas.records import AtlasRecord, OpProblem, library_versions
from sparsetrain.bench.harness import TableRow
from sparsetrain.common.cuda_graphs import capture_graph
from sparsetrain.common.devices import device_name, is_out_of_memory
from sparsetrain.common.errors import FallbackWarning, UserError, suggest
from sparsetrain.common.matmul_precision import use_matmul_precision
from sparsetrain.common.timing import median_ms, sustained_ms
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.ops.dtypes import DTYPE_NAMES

DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {"tf32": torch.float32}
"""Maps each value of `--dtype` to the dtype of the operands."""
GRAM_DTYPES = ("bf16", "fp16", "fp32", "tf32", "fp64")

# Every so many columns of a random operand are outliers, and are this many times larger.
_OUTLIER_STRIDE = 251
_OUTLIER_SCALE = 256
# About this many rows and columns of a result are compared with fp64, in chunks along K.
_SAMPLED_INDICES = 512
_REFERENCE_CHUNK_K = 2**14
# The copies of a weight together hold ten times an H100's L2, unless that takes too many.
_ROTATION_BYTES = 2**29
_MAX_COPIES = 128
# A CUDA graph of rotating calls lasts about this long, unless that takes too many calls.
_GRAPH_MS = 4.0
_MAX_GRAPH_CALLS = 512

OpCall = Callable[[], Tensor]
ErrorFunction = Callable[[Tensor], float]
"""Takes the result of an op, and returns its error against an fp64 reference."""

_Weight = TypeVar("_Weight", Tensor, ThreeLayer, RlcCsc, QuantizedMatrix, Int4Columns)
_Arguments = ParamSpec("_Arguments")

log = logging.getLogger(__name__)


# Checks of the user's options


def check_dtype(op: str, dtype: str, device: torch.device) -> None:
    """Raise a `UserError` unless `op` can be measured in `dtype` on `device`."""
    supported: Sequence[str] = tuple(DTYPES)
    if op == "gram":
        supported = GRAM_DTYPES
    elif op in ("spmm", "spmspv", "quantized"):
        supported = ("bf16", "fp16") if device.type == "cuda" else ("bf16", "fp16", "fp32")
    if dtype not in supported:
        raise UserError(f"{op} has no --dtype {dtype}. {suggest(dtype, supported)}")
    if dtype == "tf32" and device.type != "cuda":
        raise UserError("--dtype tf32 needs a GPU.")


def check_problem(problem: OpProblem, device: torch.device) -> None:
    """Raise a `UserError` unless `problem` can be measured on `device`."""
    check_dtype(problem.op, problem.dtype, device)
    if problem.dtype in ("fp8", "int8") and (
        any(size % 16 for size in problem.shape) or problem.shape[0] <= 16
    ):
        raise UserError(
            "PyTorch's 8-bit GEMMs need sizes that are multiples of 16, and more than 16 rows: "
            f"{problem}."
        )


def check_sparsities(option: str, sparsities: Iterable[float]) -> None:
    """Raise a `UserError` that names `option` unless all `sparsities` are from 0 to 1."""
    for sparsity in sparsities:
        if not 0 <= sparsity <= 1:
            raise UserError(f"{option} is the fraction of zeros, from 0 to 1, not {sparsity:g}.")


# Random inputs


def random_operand(
    rows: int, columns: int, layout: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return a Gaussian [rows, columns] matrix with outlier columns, like a real LLM's channels.

    `layout` is `n` for a row-major matrix, and `t` for a transposed one. int8 is uniform instead.
    """
    stored_shape = (rows, columns) if layout == "n" else (columns, rows)
    if dtype == torch.int8:
        stored = torch.randint(-128, 128, stored_shape, dtype=dtype, device=device)
    else:
        sampling_dtype = dtype if dtype.itemsize > 1 else torch.bfloat16
        stored = torch.empty(stored_shape, dtype=sampling_dtype, device=device)
        # This is small enough for fp8 to hold the outliers, and for fp16 to hold their products.
        stored.normal_(std=2**-4)
        matrix = stored if layout == "n" else stored.T
        matrix[:, ::_OUTLIER_STRIDE].mul_(_OUTLIER_SCALE)
    return stored.to(dtype) if layout == "n" else stored.to(dtype).T


def random_left_operand(
    rows: int, columns: int, layout: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the A of a GEMM. A transposed one is the Xᵀ of XᵀG, whose channels are its rows."""
    if layout == "n":
        return random_operand(rows, columns, "n", dtype, device)
    return random_operand(columns, rows, "n", dtype, device).T


def random_pruned_weight(
    outputs: int, inputs: int, sparsity: float, dtype: str, device: torch.device
) -> Tensor:
    """Reset torch's seed, and return an [outputs, inputs] weight with zeros at random places."""
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs, dtype=DTYPES[dtype], device=device)
    weight.div_(math.sqrt(inputs))
    return weight.masked_fill_(torch.rand(outputs, inputs, device=device) < sparsity, 0)


# Errors against fp64


def _sample_indices(size: int, device: torch.device) -> Tensor:
    """Return the indices along one dimension of a result that are compared with fp64.

    They are evenly spaced from the first index to the last. Some outliers are added, and so are the
    indices half the size away from those, which Strassen's method sums them with.
    """
    count = min(size, _SAMPLED_INDICES)
    evenly_spaced = torch.linspace(0, size - 1, count, device=device, dtype=torch.float64).long()
    outliers = torch.arange(0, size, _OUTLIER_STRIDE, device=device)[:16]
    return torch.cat([evenly_spaced, outliers, (outliers + size // 2) % size]).unique()


def _reference_entries(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the given rows and columns of `a @ b`, computed in fp64."""
    indexable = torch.float32 if a.dtype.itemsize == 1 else a.dtype  # fp8 cannot be indexed
    chunks = zip(a.split(_REFERENCE_CHUNK_K, 1), b.split(_REFERENCE_CHUNK_K), strict=True)
    partial_sums = [
        a_chunk.to(indexable)[rows].double() @ b_chunk.to(indexable)[:, columns].double()
        for a_chunk, b_chunk in chunks
    ]
    return torch.stack(partial_sums).sum(0)


def make_gram_error(x: Tensor) -> ErrorFunction:
    """Return a function for the worst error in sampled entries of XᵀX, relative to √(HᵢᵢHⱼⱼ)."""
    indices = _sample_indices(x.shape[1], x.device)
    reference = _reference_entries(x.T, x, indices, indices)
    scale = reference.diagonal().sqrt().clamp(min=1e-150)

    def error(result: Tensor) -> float:
        difference = result[indices[:, None], indices] - reference
        return (difference.abs() / scale / scale[:, None]).max().item()

    return error


def make_matmul_error(a: Tensor, b: Tensor) -> ErrorFunction:
    """Return a function for the relative error of the worst sampled row or column of `a @ b`."""
    rows = _sample_indices(len(a), a.device)
    columns = _sample_indices(b.shape[1], a.device)
    reference = _reference_entries(a, b, rows, columns)

    def error(result: Tensor) -> float:
        difference = result[rows[:, None], columns] - reference
        return max(
            (difference.norm(dim=dim) / reference.norm(dim=dim).clamp(min=1e-150)).max().item()
            for dim in (0, 1)
        )

    return error


def is_as_accurate_as_stock(error: float, stock_error: float, dtype: torch.dtype) -> bool:
    """Return whether `error` is at most twice stock PyTorch's, plus one rounding to `dtype`."""
    return error <= 2 * stock_error + torch.finfo(dtype).eps / 2


# Timing of large GEMMs


class PathTiming(NamedTuple):
    """The timing of one path, with the meanings that `AtlasRecord` gives these fields."""

    stock_ms: float
    speedup: float
    noise: float


def measure_speedups(
    stock: Callable[[], object],
    calls: Sequence[Callable[[], object]],
    device: torch.device,
    seconds: float,
) -> list[PathTiming]:
    """Time each of `calls` against `stock`, running each for `seconds` in every round."""
    stock_times, *all_times = sustained_ms([stock, *calls], device, seconds)
    timings = []
    for times in all_times:
        ratios = [stock_ms / ms for stock_ms, ms in zip(stock_times, times, strict=True)]
        speedup = statistics.median(ratios)
        noise = (max(ratios) - min(ratios)) / 2 / speedup
        timings.append(PathTiming(statistics.median(stock_times), speedup, noise))
    return timings


def round_significant(value: float, digits: int) -> float:
    """Round `value` to so many significant digits, which keeps the atlas file short."""
    return float(f"{value:.{digits}g}")


def measure_paths(
    problem: OpProblem,
    device: torch.device,
    seconds: float,
    *,
    stock: OpCall,
    paths: Mapping[str, OpCall],
    error: ErrorFunction,
    is_accurate: Callable[[str, float, float], bool],
) -> list[AtlasRecord]:
    """Check and time paths of `gram` or `matmul`. A path that has to fall back gets no record.

    Args:
        problem: The problem that the calls compute.
        device: The device that they run on.
        seconds: How long each path runs in each round.
        stock: The baseline.
        paths: The call of each path, by its name.
        error: Gives the error of a result.
        is_accurate: Takes a path's name, its error and the baseline's error.
    """
    with (
        use_matmul_precision("tf32" if problem.dtype == "tf32" else "ieee"),
        warnings.catch_warnings(action="error", category=FallbackWarning),
    ):
        stock_error = error(stock())
        if not math.isfinite(stock_error):
            raise UserError(
                f"{problem} cannot be checked: with so large a K, PyTorch's own result overflows."
            )
        errors = {}
        for path, call in paths.items():
            with contextlib.suppress(FallbackWarning):
                # In this order, `min` turns NaN as well as infinity into a number that JSON holds.
                errors[path] = min(1e300, error(call()))
        timings = measure_speedups(stock, [paths[path] for path in errors], device, seconds)
    return [
        AtlasRecord(
            **problem._asdict(),
            device=device_name(device),
            density=1.0,
            path=path,
            stock_ms=round_significant(timing.stock_ms, 4),
            speedup=round_significant(timing.speedup, 4),
            noise=round(timing.noise, 4),
            error=round_significant(errors[path], 3),
            stock_error=round_significant(stock_error, 3),
            accurate=is_accurate(path, errors[path], stock_error),
            libraries=library_versions(),
        )
        for path, timing in zip(errors, timings, strict=True)
    ]


def skip_if_out_of_memory(
    measure: Callable[Concatenate[OpProblem, _Arguments], list[AtlasRecord]],
) -> Callable[Concatenate[OpProblem, _Arguments], list[AtlasRecord]]:
    """Decorate `measure` to warn and return no records if its problem does not fit in memory."""

    @functools.wraps(measure)
    def measure_or_skip(
        problem: OpProblem, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> list[AtlasRecord]:
        try:
            return measure(problem, *args, **kwargs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            log.warning("Skipped %s: it does not fit in memory.", problem)
            return []

    return measure_or_skip


# Timing of few-token matmuls, over rotating copies of a weight


def rotating_copies(weight: _Weight, fraction_read: float = 1.0) -> list[_Weight]:
    """Return so many copies of `weight` that none is still in L2 when its turn comes again.

    `fraction_read` is the fraction of the weight's bytes that one call reads. A CPU gets one copy.
    """
    count = 1
    if weight.device.type == "cuda":
        bytes_read = max(weight.nbytes * fraction_read, 1)
        count = min(math.ceil(_ROTATION_BYTES / bytes_read), _MAX_COPIES)
    if isinstance(weight, Tensor):
        return [weight.clone() for _ in range(count)]
    return [
        weight._from_tensors([tensor.clone() for tensor in weight._tensors()], *weight.shape)
        for _ in range(count)
    ]


def transposed_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear` with the operands swapped, for which cuBLAS may have a faster kernel."""
    return (weight @ x.T).T


def _capture_calls(calls: Sequence[OpCall], device: torch.device) -> OpCall:
    """Return one function that makes all `calls` in order, as a CUDA graph on a GPU."""

    def call_all(_: dict[str, Tensor]) -> Tensor:
        for call in calls:
            y = call()
        return y[:1, :1]  # Each replay clones the output, so keep it tiny.

    # The calls hold their own inputs. The empty tensor only tells the capture which device to use.
    no_inputs = {"x": torch.empty(0, device=device)}
    return functools.partial(capture_graph(call_all, no_inputs), no_inputs)


def measure_rotating_speedups(
    variants: Mapping[str, Sequence[OpCall]], device: torch.device, seconds: float
) -> TableRow:
    """Time variants of a few-token matmul against the faster of two dense baselines.

    Args:
        variants: For each variant, a call for each of its weight's `rotating_copies`. The variants
            `stock` and `stock_transposed` are the baselines.
        device: The device that the calls run on.
        seconds: How long each variant runs in each round.

    Returns:
        The baseline's `stock_ms`, and each other variant's speed-up as `NAME` and `NAME_noise`.
    """
    # On a GPU, each variant becomes a CUDA graph of a few milliseconds, which hides the launches.
    estimated_ms = median_ms(variants["stock"][:1], device, 3)[0]
    min_calls = min(_GRAPH_MS / estimated_ms, _MAX_GRAPH_CALLS) if device.type == "cuda" else 1
    graphs = []
    call_counts = []
    for calls in variants.values():
        calls[0]()  # Kernels must be compiled before they are captured.
        rotations = list(calls) * math.ceil(min_calls / len(calls))
        graphs.append(_capture_calls(rotations, device))
        call_counts.append(len(rotations))

    graph_times = sustained_ms(graphs, device, seconds)
    call_times = {
        name: [ms / count for ms in times]
        for name, count, times in zip(variants, call_counts, graph_times, strict=True)
    }
    baselines = [call_times.pop("stock"), call_times.pop("stock_transposed")]
    stock_times = min(baselines, key=statistics.median)
    row = {"stock_ms": statistics.median(stock_times)}
    for name, times in call_times.items():
        ratios = [stock_ms / ms for stock_ms, ms in zip(stock_times, times, strict=True)]
        row[name] = statistics.median(ratios)
        row[f"{name}_noise"] = (max(ratios) / min(ratios) - 1) / 2
    return row

"""Win zones: the sizes at which each path of `matmul`, `gram` and the sparse FFN is fastest.

The zones start from built-in rules, which the atlas's measurements then refine.
"""

import functools
import logging
import math
import statistics
from collections.abc import Iterable, Sequence

import torch

from sparsetrain.atlas.formats import max_spmm_tokens
from sparsetrain.atlas.records import (
    AtlasRecord,
    library_versions,
    load_records,
    same_major_versions,
    shipped_devices,
    store_records,
)
from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.devices import device_name

STRASSEN_LEVELS = {"strassen": 1, "strassen2": 2}
"""The Strassen paths, and their levels of recursion.

They round differently from a plain GEMM, so they run only where they were measured.
"""
MAX_STOCK_GRAM_RESULT = 2**24
"""The most entries in a result for which `gram`'s whole GEMM can do without its symmetry pass."""

# A measurement applies to sizes up to this factor from its own, in each dimension.
_MAX_SIZE_RATIO = 2.0
# Strassen must beat the next best path by this fraction.
_WIN_MARGIN = 0.01
# Strassen pads each of its blocks to a multiple of this size.
_STRASSEN_ALIGNMENT = 128
# Where it was not measured, the triangle is assumed to halve the time, as it halves the FLOPs.
_DEFAULT_TRIANGLE_SPEEDUP = 2.0
# On a GPU it needs so many multiply-adds. An H100's broke even at half of them.
_MIN_TRIANGLE_WORK = 2**35
# Its square tiles must also cover no more than this share of the result.
_MAX_TRIANGLE_SHARE = 0.8
_TRIANGLE_TILE = 256
# With more tokens it runs in any case, since cuBLAS's error grows with them and its own does not.
_MAX_STOCK_GRAM_TOKENS = 2**16
_MAX_SPARSE_GRAM_DENSITY = 0.01

stock_matmul_cases: set[object] = set()
"""A cache, filled by `ops.matmul`, of the operand descriptions that lie outside every win zone."""

log = logging.getLogger(__name__)


def _log_distance(record: AtlasRecord, shape: Sequence[int]) -> float:
    """Return the largest absolute log ratio between a dimension of `shape` and the record's."""
    pairs = zip(shape, record.shape, strict=True)
    return max(abs(math.log(size / measured)) for size, measured in pairs)


def _nearest_record(records: Iterable[AtlasRecord], shape: Sequence[int]) -> AtlasRecord | None:
    """Return the record nearest to `shape`, or None if none is near enough to apply."""
    nearest = min(records, key=lambda record: _log_distance(record, shape), default=None)
    if nearest is None or _log_distance(nearest, shape) > math.log(_MAX_SIZE_RATIO):
        return None
    return nearest


def _padding_factor(op: str, shape: Sequence[int], levels: int) -> float:
    """Return the FLOPs of Strassen's padded problem over those of the unpadded one."""
    gemm_shape = (shape[0], *shape) if op == "gram" else shape
    alignment = _STRASSEN_ALIGNMENT << levels
    return math.prod(1 + (-size % alignment) / size for size in gemm_shape)


def _conservative_speedup(
    records: list[AtlasRecord], shape: tuple[int, ...]
) -> tuple[float, AtlasRecord | None]:
    """Return the speed-up that one Strassen path can be relied on for, and the record behind it.

    Strassen's gain grows with size, so a zone reaches only upward from a measured win. The nearest
    measurement of any size can still lower the estimate, or rule the path out by being inaccurate.

    Args:
        records: The measurements of one path, for one op, device, dtype and layout.
        shape: The size to estimate the speed-up at.
    """
    no_larger = [
        record
        for record in records
        if all(measured <= size for measured, size in zip(record.shape, shape, strict=True))
    ]
    below = _nearest_record(no_larger, shape)
    evidence = [record for record in (below, _nearest_record(records, shape)) if record]
    if below is None or not all(record.accurate for record in evidence):
        return 0.0, None
    # Take the noise and the measured size's padding out, and then put this size's padding in.
    levels = STRASSEN_LEVELS[below.path]
    unpadded = min(
        record.speedup * (1 - record.noise) * _padding_factor(below.op, record.shape, levels)
        for record in evidence
    )
    return unpadded / _padding_factor(below.op, shape, levels), below


def _is_small_gram(shape: Sequence[int], matrices: int = 1) -> bool:
    """Return whether a GPU's triangle is expected to save less than it costs."""
    features, tokens = shape
    if tokens > _MAX_STOCK_GRAM_TOKENS or matrices * features**2 > MAX_STOCK_GRAM_RESULT:
        return False
    tiles = ceil_div(features, _TRIANGLE_TILE)
    triangle_area = tiles * (tiles + 1) // 2 * _TRIANGLE_TILE**2
    return (
        triangle_area > _MAX_TRIANGLE_SHARE * features**2
        or matrices * features**2 * tokens < _MIN_TRIANGLE_WORK
    )


def _best_plain_gram_path(
    records: list[AtlasRecord], device: str, shape: tuple[int, ...], matrices: int
) -> tuple[str, float]:
    """Return `triangle` or `stock`, whichever is faster, and the speed-up that Strassen must beat.

    A GPU takes `stock` for small inputs, and everything else takes the triangle, unless a nearby
    measurement shows by more than its noise that the other path is faster. Speed-ups refer to a
    bare GEMM, which `stock` is taken to equal where it was not measured.
    """
    is_small = False
    if device != "CPU":
        is_small = _is_small_gram(shape, matrices)
        records = [record for record in records if _is_small_gram(record.shape) == is_small]

    def speedup(path: str, default: float, is_expected: bool) -> float:
        record = _nearest_record((record for record in records if record.path == path), shape)
        if record is None:
            return default
        return record.speedup * (1 + record.noise if is_expected else 1 - record.noise)

    triangle = speedup("triangle", 0.0 if is_small else _DEFAULT_TRIANGLE_SPEEDUP, not is_small)
    stock = speedup("stock", 1.0, is_small)
    return ("stock", stock) if stock > triangle else ("triangle", triangle)


@functools.cache
def _suggest_probe_once(measured_with: str) -> None:
    log.warning(
        "Strassen won at this size with %s, but stays off with %s. "
        "Run `sparsetrain probe` to measure it again.",
        measured_with,
        library_versions(),
    )


def best_path(
    op: str,
    device: str,
    dtype: str,
    layout: str,
    shape: tuple[int, ...],
    libraries: str,
    matrices: int = 1,
) -> str:
    """Return the fastest path of `matmul` or `gram`: `stock`, `triangle` or a Strassen path.

    Args:
        op, dtype, layout, shape: As in `OpProblem`.
        device: The name of the device.
        libraries: The `library_versions` to decide for. A Strassen win counts only if it was
            measured with the same major versions. Both sides of it are cuBLAS's GEMMs, so a minor
            version is taken to change them alike.
        matrices: For `gram`, the number of inputs of this shape in a batch.
    """
    records = [
        record
        for record in load_records()
        if (record.op, record.device, record.dtype, record.layout) == (op, device, dtype, layout)
        and not record.is_outdated
    ]
    path = "stock"
    speedup_to_beat = 1.0
    if op == "gram":
        path, speedup_to_beat = _best_plain_gram_path(records, device, shape, matrices)
    for candidate in STRASSEN_LEVELS:
        measurements = [record for record in records if record.path == candidate]
        speedup, record = _conservative_speedup(measurements, shape)
        if record and speedup > speedup_to_beat * (1 + _WIN_MARGIN):
            if same_major_versions(record.libraries, libraries):
                path = candidate
                speedup_to_beat = speedup
            else:
                _suggest_probe_once(record.libraries)
    return path


@functools.lru_cache(maxsize=4096)
def choose_path(
    op: str,
    device: torch.device,
    dtype: str,
    layout: str,
    shape: tuple[int, ...],
    matrices: int = 1,
) -> str:
    """Return the `best_path` for `device` and the installed libraries, or `stock` if empty."""
    if not all(shape):
        return "stock"
    return best_path(op, device_name(device), dtype, layout, shape, library_versions(), matrices)


@functools.cache
def _smallest_winning_matrix() -> float:
    """Return the fewest elements in an operand or result of any matmul that Strassen has won."""
    shapes = [
        record.shape
        for record in load_records()
        if record.op == "matmul"
        and record.accurate
        and record.speedup > 1
        and not record.is_outdated
    ]
    return min((math.prod(shape) / max(shape) for shape in shapes), default=math.inf)


def too_small_for_strassen(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether `a @ b` and both of its gradient GEMMs are certainly outside every zone.

    This is a cheap first test. It is always false while `torch.compile` traces.
    """
    if torch.compiler.is_compiling():
        return False
    return min(a.numel(), b.numel()) < _smallest_winning_matrix()


def sparse_gram_wins(density: float) -> bool:
    """Return whether packing X as TwELL and taking XᵀX from that beats the triangle."""
    return density < _MAX_SPARSE_GRAM_DENSITY


def _nearby_ffn_probes(
    device: torch.device, path: str, hidden: int, neurons: int
) -> list[AtlasRecord]:
    """Return what `probe` has measured for FFNs of about this size."""
    # Probes with any number of tokens count, so each record is compared at its own number.
    return [
        record
        for record in load_records()
        if (record.op, record.layout) == ("ffn", "nt")
        and (record.device, record.path) == (device_name(device), path)
        and _log_distance(record, (record.shape[0], hidden, neurons))
        <= math.log(_MAX_SIZE_RATIO) / 2
    ]


def has_ffn_costs(device: torch.device, path: str, hidden: int, neurons: int) -> bool:
    """Return whether the FFN's cost model was fitted on this device, or probed at about this size.

    The GPUs of the shipped atlas are those on which it was fitted. The arguments are those of
    `ffn_correction`.
    """
    if device.type != "cuda" or _nearby_ffn_probes(device, path, hidden, neurons):
        return True
    return device_name(device) in shipped_devices()


def ffn_correction(device: torch.device, path: str, hidden: int, neurons: int) -> float:
    """Return the factor that makes the FFN's cost model agree with probes of about this size.

    Args:
        device: The device that the FFN runs on.
        path: The `path` of the cost model to correct.
        hidden: The FFN's hidden size.
        neurons: The FFN's number of neurons.
    """
    nearby = _nearby_ffn_probes(device, path, hidden, neurons)
    if not nearby:
        return 1.0
    # Take a geometric mean in which probes near the break-even density count most.
    weights = [min(record.speedup, 1 / record.speedup) ** 4 for record in nearby]
    log_ratios = [math.log(record.expected_speedup / record.speedup) for record in nearby]
    return math.exp(statistics.fmean(log_ratios, weights))


def add_measurements(records: Iterable[AtlasRecord]) -> None:
    """Store `records` in the user's atlas, and make this process's choices follow them."""
    store_records(records)
    clear_caches()


def clear_caches() -> None:
    """Drop all cached records and choices, so that the next choice reads the atlas again."""
    for cached in (load_records, choose_path, _smallest_winning_matrix, max_spmm_tokens):
        cached.cache_clear()
    stock_matmul_cases.clear()

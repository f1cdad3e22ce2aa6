"""Which path is fastest for a device, a type and a size: built-in zones, refined by what was measured."""

import functools
import logging
import math
import statistics
from collections.abc import Iterable, Sequence

import torch

from sparsetrain.atlas import records as stored
from sparsetrain.atlas.records import Record
from sparsetrain.atlas.spmm import most_sparse_tokens
from sparsetrain.common.devices import device_name

LEVELS = {"strassen": 1, "strassen2": 2}
"""The paths that round differently from a plain product, and so run only where they were measured."""

_REACH = 2.0  # a measurement speaks for sizes up to this factor from its own, in each dimension
_MARGIN = 0.01
_BLOCK = 128  # Strassen pads each of its blocks to a multiple of this
_SPARSE_GRAM_DENSITY = 0.01

fell_through: set[object] = set()
"""What `matmul` has already found to lie outside every zone."""

log = logging.getLogger(__name__)


def _distance(record: Record, shape: Sequence[int]) -> float:
    return max(abs(math.log(size / its)) for size, its in zip(shape, record.shape, strict=True))


def _nearest(records: Iterable[Record], shape: Sequence[int]) -> Record | None:
    found = min(records, key=lambda record: _distance(record, shape), default=None)
    return found if found and _distance(found, shape) <= math.log(_REACH) else None


def _padding(op: str, shape: Sequence[int], levels: int) -> float:
    """Work done over work needed."""
    sizes = (shape[0], *shape) if op == "gram" else shape
    return math.prod(1 + -size % (_BLOCK << levels) / size for size in sizes)


def _sure_speedup(records: list[Record], shape: tuple[int, ...]) -> tuple[float, Record | None]:
    """The least that one Strassen path can be counted on for. Its gain grows with size, so zones reach upward."""
    below = _nearest(
        (r for r in records if all(a <= b for a, b in zip(r.shape, shape, strict=True))), shape
    )
    witnesses = [record for record in (below, _nearest(records, shape)) if record]
    if below is None or not all(record.accurate for record in witnesses):
        return 0.0, None
    op, levels = below.op, LEVELS[below.path]
    unpadded = min(r.speedup * (1 - r.noise) * _padding(op, r.shape, levels) for r in witnesses)
    return unpadded / _padding(op, shape, levels), below


@functools.cache
def _suggest_probe(libraries: str) -> None:
    log.warning(
        "Strassen won at this size with %s, but stays off with %s. `sparsetrain probe` measures it anew.",
        libraries,
        stored.libraries(),
    )


def best_path(
    op: str, device: str, dtype: str, layout: str, shape: tuple[int, ...], libraries: str
) -> str:
    """`stock`, `triangle` or one of `LEVELS`."""
    known = [
        r
        for r in stored.records()
        if (r.op, r.device, r.dtype, r.layout) == (op, device, dtype, layout)
    ]
    path, to_beat = "stock", 1.0
    if op == "gram":
        # The stock path has to mirror its product too, so it is slower than the bare one that speed-ups refer to.
        triangle, stock = (
            _nearest((r for r in known if r.path == name), shape) for name in ("triangle", "stock")
        )
        path, to_beat = "triangle", triangle.speedup * (1 + triangle.noise) if triangle else 2.0
        if stock and stock.speedup * (1 - stock.noise) > to_beat:
            path, to_beat = "stock", stock.speedup
    for candidate in LEVELS:
        speedup, record = _sure_speedup(
            [record for record in known if record.path == candidate], shape
        )
        if record and speedup > to_beat * (1 + _MARGIN):
            if record.libraries == libraries:
                path, to_beat = candidate, speedup
            else:
                _suggest_probe(record.libraries)
    return path


@functools.lru_cache(maxsize=4096)
def choose(op: str, device: torch.device, dtype: str, layout: str, shape: tuple[int, ...]) -> str:
    return (
        best_path(op, device_name(device), dtype, layout, shape, stored.libraries())
        if all(shape)
        else "stock"
    )


@functools.cache
def _smallest_win() -> float:
    """The fewest numbers in the smallest of a product's three matrices, wherever Strassen has won."""
    shapes = [
        r.shape for r in stored.records() if r.op == "matmul" and r.accurate and r.speedup > 1
    ]
    return min((math.prod(shape) / max(shape) for shape in shapes), default=math.inf)


def too_small(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A quick no, for a product and its gradients alike."""
    return not torch.compiler.is_compiling() and min(a.numel(), b.numel()) < _smallest_win()


def sparse_gram_wins(density: float) -> bool:
    """Whether packing activations as TwELL, and taking XᵀX from that, beats the triangle."""
    return density < _SPARSE_GRAM_DENSITY


def ffn_correction(device: torch.device, path: str, hidden: int, neurons: int) -> float:
    """What the sparse FFN's built-in cost must be multiplied by, to agree with probes of blocks of about this size.

    Probes near the density at which the two paths are level count most.
    """
    near = [
        record
        for record in stored.records()
        if (record.op, record.device, record.path) == ("ffn", device_name(device), path)
        and _distance(record, (record.shape[0], hidden, neurons)) <= math.log(_REACH) / 2
    ]
    weights = [min(record.speedup, 1 / record.speedup) ** 4 for record in near]
    logs = [math.log(record.expected_speedup / record.speedup) for record in near]
    return math.exp(statistics.fmean(logs, weights)) if near else 1.0


def remember(records: Iterable[Record]) -> None:
    """Store new measurements, and let this process's choices follow them."""
    stored.store(records)
    forget()


def forget() -> None:
    """Read the atlas anew at the next choice."""
    for cached in (stored.records, choose, _smallest_win, most_sparse_tokens):
        cached.cache_clear()
    fell_through.clear()

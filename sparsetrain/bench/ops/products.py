"""Time and check each path of `gram` and `matmul` at one size, beside stock PyTorch."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain import ops
from sparsetrain.atlas.records import Record, libraries
from sparsetrain.atlas.zones import LEVELS
from sparsetrain.common.devices import device_name
from sparsetrain.common.errors import FallbackWarning, UserError, suggest
from sparsetrain.common.timing import sustained_ms
from sparsetrain.ops.dtypes import NAMES, accumulator_dtype
from sparsetrain.optim.roots import multiplying_in

DTYPES = {name: dtype for dtype, name in NAMES.items()} | {"tf32": torch.float32}
GRAM_DTYPES = ("bf16", "fp16", "fp32", "tf32", "fp64")
_OUTLIER, _OUTLIER_EVERY = 256, 251
_CHECKED = 512  # rows and columns, against fp64
_CHECKED_DEPTH = 2**14  # at a time
_STRASSEN_GRAM_ERROR = 5e-4


class Problem(NamedTuple):
    op: str
    dtype: str
    layout: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.op} {self.dtype} {self.layout} {' × '.join(map(str, self.shape))}"

    def check(self, device: torch.device) -> None:
        narrow = ("bf16", "fp16") if device.type == "cuda" else ("bf16", "fp16", "fp32")
        known = {"gram": GRAM_DTYPES, "spmm": narrow, "spmspv": narrow}.get(self.op, tuple(DTYPES))
        if self.dtype not in known:
            raise UserError(f"{self.op} has no --dtype {self.dtype}. {suggest(self.dtype, known)}")
        if self.dtype == "tf32" and device.type != "cuda":
            raise UserError("--dtype tf32 needs a GPU.")
        if self.dtype in ("fp8", "int8") and (
            any(size % 16 for size in self.shape) or self.shape[0] <= 16
        ):
            raise UserError(
                f"PyTorch's 8-bit products need multiples of 16, and more than 16 rows: {self}."
            )


def _matrix(rows: int, columns: int, held: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gaussian, with a few columns far larger, as the channels of a real LLM are."""
    shape = (rows, columns) if held == "n" else (columns, rows)
    if dtype == torch.int8:
        stored = torch.randint(-128, 128, shape, dtype=dtype, device=device)
    else:
        stored = torch.empty(
            shape, dtype=dtype if dtype.itemsize > 1 else torch.bfloat16, device=device
        )
        # Small enough for fp8 to hold the outliers, and for fp16 to hold their products.
        stored.normal_(std=2**-4)
        (stored if held == "n" else stored.T)[:, ::_OUTLIER_EVERY].mul_(_OUTLIER)
    return stored.to(dtype) if held == "n" else stored.to(dtype).T


def _sample(size: int, device: torch.device) -> Tensor:
    """The outliers' neighbours and partners are among them, and so is the last index."""
    every = torch.linspace(
        0, size - 1, min(size, _CHECKED), device=device, dtype=torch.float64
    ).long()
    outliers = torch.arange(0, size, _OUTLIER_EVERY, device=device)[:16]
    return torch.cat([every, outliers, (outliers + size // 2) % size]).unique()


def _exact(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Those entries of a b, in fp64."""
    wide = torch.float32 if a.dtype.itemsize == 1 else a.dtype  # fp8 cannot be indexed
    parts = zip(a.split(_CHECKED_DEPTH, 1), b.split(_CHECKED_DEPTH), strict=True)
    return torch.stack(
        [x.to(wide)[rows].double() @ y.to(wide)[:, columns].double() for x, y in parts]
    ).sum(0)


def gram_error(x: Tensor) -> Callable[[Tensor], float]:
    """The worst error of sampled entries, relative to √(HᵢᵢHⱼⱼ)."""
    chosen = _sample(x.shape[1], x.device)
    exact = _exact(x.T, x, chosen, chosen)
    scale = exact.diagonal().sqrt().clamp(min=1e-150)
    return lambda found: (
        ((found[chosen[:, None], chosen] - exact).abs() / scale / scale[:, None]).max().item()
    )


def matmul_error(a: Tensor, b: Tensor) -> Callable[[Tensor], float]:
    """The relative error of the worst sampled row or column."""
    rows, columns = _sample(len(a), a.device), _sample(b.shape[1], a.device)
    exact = _exact(a, b, rows, columns)

    def error(found: Tensor) -> float:
        wrong = found[rows[:, None], columns] - exact
        return max(
            (wrong.norm(dim=dim) / exact.norm(dim=dim).clamp(min=1e-150)).max().item()
            for dim in (0, 1)
        )

    return error


def stock_gram(x: Tensor) -> Tensor:
    wide = accumulator_dtype(x.dtype)
    return (
        torch.mm(x.T, x, out_dtype=wide)
        if x.is_cuda and x.dtype != wide
        else (y := x.to(wide)).T @ y
    )


def is_accurate(op: str, path: str, error: float, stock_error: float) -> bool:
    if op == "gram":
        return (
            error < _STRASSEN_GRAM_ERROR if path == "strassen" else error <= 2 * stock_error + 1e-7
        )
    return error <= 4 ** LEVELS.get(path, 2) * stock_error


def paths_of(problem: Problem) -> list[str]:
    if problem.op == "matmul":
        return list(LEVELS)
    return ["stock", "triangle", *(["strassen"] if problem.dtype in ("bf16", "fp16") else [])]


def speedups(
    calls: Sequence[Callable[[], object]], device: torch.device, seconds: float
) -> list[tuple[float, ...]]:
    """For each call but the first: the first's time, the speed-up over it, and half its spread between rounds."""
    stock, *others = sustained_ms(calls, device, seconds)
    found: list[tuple[float, ...]] = []
    for times in others:
        ratios = [theirs / ours for theirs, ours in zip(stock, times, strict=True)]
        middle = statistics.median(ratios)
        found.append((statistics.median(stock), middle, (max(ratios) - min(ratios)) / 2 / middle))
    return found


def measure(
    problem: Problem, paths: Sequence[str], device: torch.device, seconds: float
) -> list[Record]:
    """A path that has to fall back gets no record."""
    torch.manual_seed(0)
    (op, name, layout, shape), dtype = problem, DTYPES[problem.dtype]
    if op == "gram":
        x = _matrix(shape[1], shape[0], layout[1], dtype, device)
        stock, call, error = partial(stock_gram, x), partial(ops.gram, x), gram_error(x)
    else:
        a = _matrix(shape[0], shape[2], layout[0], dtype, device)
        b = _matrix(shape[2], shape[1], layout[1], dtype, device)
        stock, call, error = (
            partial(ops.matmul, a, b, path="stock"),
            partial(ops.matmul, a, b),
            matmul_error(a, b),
        )
    precision = "tf32" if name == "tf32" else "ieee"
    with (
        multiplying_in(precision),
        warnings.catch_warnings(action="error", category=FallbackWarning),
    ):
        stock_error, errors = error(stock()), {}
        if not math.isfinite(stock_error):
            raise UserError(
                f"{problem} cannot be checked: at this depth, PyTorch's own result overflows."
            )
        for path in paths:
            with contextlib.suppress(FallbackWarning):
                errors[path] = min(
                    1e300, error(call(path=path))
                )  # NaN too becomes a number that JSON can hold
        timed = speedups([stock, *(partial(call, path=path) for path in errors)], device, seconds)
    return [
        Record(
            op=op,
            device=device_name(device),
            dtype=name,
            layout=layout,
            shape=shape,
            density=1.0,
            path=path,
            stock_ms=float(f"{stock_ms:.4g}"),
            speedup=float(f"{speedup:.4g}"),
            noise=round(noise, 4),
            error=float(f"{found:.3g}"),
            stock_error=float(f"{stock_error:.3g}"),
            accurate=is_accurate(op, path, found, stock_error),
            libraries=libraries(),
        )
        for (path, found), (stock_ms, speedup, noise) in zip(errors.items(), timed, strict=True)
    ]

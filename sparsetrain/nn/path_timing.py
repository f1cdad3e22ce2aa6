"""Time an FFN's two paths on a GPU that the cost models were not fitted to, and keep the result.

The sparse path is timed at a few densities, on synthetic firing. A cost model then serves only to
say where a layer's real firing lies between those points, and every cost is a measured one.
"""

import logging
import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.atlas.ffn import FfnCostModel, sparse_cost
from sparsetrain.atlas.records import AtlasRecord, format_shape, library_versions, load_records
from sparsetrain.atlas.synthetic_ffn import synthetic_inputs
from sparsetrain.atlas.zones import add_measurements
from sparsetrain.common import devices
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import now
from sparsetrain.ops.dtypes import DTYPE_NAMES
from sparsetrain.ops.ffn.baseline import baseline_ffn
from sparsetrain.ops.ffn.function import sparse_ffn

DENSITIES = (0.001, 0.005, 0.02, 0.08)
# A stored timing applies to micro-batches of up to this factor more or fewer tokens.
_MAX_TOKENS_RATIO = 1.5
_ROUNDS = 3
_CALLS_PER_ROUND = 4
_CHECKED_TOKENS = 256
_MAX_ERROR_RATIO = 2  # over dense PyTorch's error

log = logging.getLogger(__name__)


class TimedFfn(NamedTuple):
    """What a timing depends on, besides the GPU and the libraries."""

    tokens: int
    hidden: int
    neurons: int
    gated: bool
    dtype: torch.dtype

    @property
    def layout(self) -> str:
        """The `layout` of its records in the atlas, which tells them from those of `probe`."""
        return "gated" if self.gated else "ungated"


def path_timings(ffn: TimedFfn, device: torch.device, model: FfnCostModel) -> list[AtlasRecord]:
    """Return a record for each of `DENSITIES`, from the atlas or else from a new measurement."""
    if stored := _stored_timings(ffn, device, model):
        return stored
    start = now(device)
    # The run's random numbers must not depend on whether the atlas had the records.
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        devices.device_guard(device),
        torch.enable_grad(),
    ):
        (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(0)
        records = [_measure(ffn, density, device, model) for density in DENSITIES]
    speedups = ", ".join(f"{each.speedup:.2f}× at {each.density:.1%}" for each in records)
    log.warning(
        "The atlas has no costs for the %s, so both paths of a %s FFN were timed, in %.0f s. "
        "The sparse path's speed-up is %s non-zeros.",
        devices.device_name(device),
        format_shape(ffn[:3]),
        now(device) - start,
        speedups,
    )
    try:
        add_measurements(records)
    except (UserError, OSError) as error:
        log.warning("The timings could not be stored, so the next run repeats them. %s", error)
    return records


def _stored_timings(ffn: TimedFfn, device: torch.device, model: FfnCostModel) -> list[AtlasRecord]:
    """Return the atlas's timings of this FFN at the nearest number of tokens, if that is near."""
    wanted = (devices.device_name(device), DTYPE_NAMES[ffn.dtype], ffn.layout, model.path)
    records = [
        record
        for record in load_records()
        if (record.device, record.dtype, record.layout, record.path) == wanted
        and record.shape[1:] == (ffn.hidden, ffn.neurons)
        and record.libraries == library_versions()
        and 1 / _MAX_TOKENS_RATIO <= record.shape[0] / ffn.tokens <= _MAX_TOKENS_RATIO
    ]
    nearest = min(records, key=lambda each: abs(each.shape[0] - ffn.tokens), default=None)
    records = [record for record in records if nearest and record.shape == nearest.shape]
    return records if len(records) == len(DENSITIES) else []


def _measure(
    ffn: TimedFfn, density: float, device: torch.device, model: FfnCostModel
) -> AtlasRecord:
    """Time the forward and backward pass of both paths, and check the sparse path's output."""
    inputs = synthetic_inputs(*ffn[:3], density * ffn.neurons, ffn.gated, device)
    operands: list[Any] = [
        None if each is None else each.to(ffn.dtype).requires_grad_() for each in inputs[1:5]
    ]
    del inputs
    leaves = [operand for operand in operands if operand is not None]
    dy = torch.randn_like(operands[0])

    def training_step(function: Callable[..., Tensor]) -> None:
        torch.autograd.grad(function(*operands), leaves, dy)

    paths = (baseline_ffn, lambda *arguments: sparse_ffn(*arguments).y)
    dense_ms, sparse_ms = _wall_ms([partial(training_step, path) for path in paths], device)

    with torch.no_grad():
        output = sparse_ffn(*operands)
        error = _error_ratio(output.y, operands)
    predicted = sparse_cost(
        rates=output.firing[None] / ffn.tokens,
        neurons=torch.tensor([ffn.neurons], device=device),
        hidden=torch.tensor([ffn.hidden], device=device),
        tokens=torch.tensor([ffn.tokens], device=device),
        gated=torch.tensor([ffn.gated], device=device),
        model=model,
    )
    return AtlasRecord(
        op="ffn",
        device=devices.device_name(device),
        dtype=DTYPE_NAMES[ffn.dtype],
        layout=ffn.layout,
        shape=ffn[:3],
        density=density,
        path=model.path,
        stock_ms=dense_ms,
        speedup=dense_ms / sparse_ms,
        noise=0.0,
        error=error if math.isfinite(error) else sys.float_info.max,
        stock_error=1.0,
        accurate=error <= _MAX_ERROR_RATIO,
        libraries=library_versions(),
        expected_speedup=1 / predicted.item(),
    )


def _error_ratio(y: Tensor, operands: list[Any]) -> float:
    """Return the error of the first tokens' `y` over dense PyTorch's, both against fp64."""
    operands = [operands[0][:_CHECKED_TOKENS], *operands[1:]]
    in_fp64: list[Any] = [None if each is None else each.double() for each in operands]
    exact = baseline_ffn(*in_fp64)
    # The floor keeps the ratio meaningful where PyTorch happens to be exact, or nearly so.
    floor = torch.finfo(y.dtype).eps * exact.norm() + torch.finfo(torch.float64).tiny
    dense_error = (baseline_ffn(*operands) - exact).norm().maximum(floor)
    return ((y[:_CHECKED_TOKENS] - exact).norm() / dense_error).item()


def _wall_ms(calls: list[Callable[[], None]], device: torch.device) -> list[float]:
    """Return each call's median time when it runs back to back, so that slow launches count too."""
    for call in calls:
        call()  # This compiles the kernels.
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, call_times in zip(calls, times, strict=True):
            start = now(device)
            for _ in range(_CALLS_PER_ROUND):
                call()
            call_times.append((now(device) - start) * 1e3 / _CALLS_PER_ROUND)
    return [statistics.median(call_times) for call_times in times]

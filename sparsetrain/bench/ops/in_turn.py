"""Products of a few tokens, timed over copies of a weight that take turns, so that none comes from L2."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsetrain.bench.ops.products import DTYPES
from sparsetrain.common.cuda_graphs import replayed
from sparsetrain.common.errors import UserError
from sparsetrain.common.timing import median_ms, sustained_ms
from sparsetrain.formats import RlcCsc, ThreeLayer

_BYTES_IN_TURN, _MOST_COPIES = 2**29, 128  # ten times an H100's L2
_GRAPH_MS, _LONGEST_GRAPH = 4.0, 512

Call = Callable[[], Tensor]
_Weight = TypeVar("_Weight", Tensor, ThreeLayer, RlcCsc)


def require_shares(option: str, shares: Iterable[float]) -> None:
    if wrong := [share for share in shares if not 0 <= share <= 1]:
        raise UserError(f"{option} is the share of zeros, from 0 to 1, not {wrong[0]:g}.")


def random_weight(
    outputs: int, inputs: int, sparsity: float, dtype: str, device: torch.device
) -> Tensor:
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs, dtype=DTYPES[dtype], device=device).div_(
        math.sqrt(inputs)
    )
    return weight.masked_fill_(torch.rand(outputs, inputs, device=device) < sparsity, 0)


def copies(weight: _Weight, read: float = 1.0) -> list[_Weight]:
    """`read` is the share of its bytes that a product reads."""
    wanted = (
        math.ceil(_BYTES_IN_TURN / max(weight.nbytes * read, 1))
        if weight.device.type == "cuda"
        else 1
    )
    count = range(min(wanted, _MOST_COPIES))
    if isinstance(weight, Tensor):
        return [weight.clone() for _ in count]
    return [
        weight._of([tensor.clone() for tensor in weight._tensors()], *weight.shape) for _ in count
    ]


def is_accurate(error: float, stock_error: float, dtype: torch.dtype) -> bool:
    return error <= 2 * stock_error + torch.finfo(dtype).eps / 2


def _in_turn(calls: Sequence[Call], _: dict[str, Tensor]) -> Tensor:
    for call in calls:
        y = call()
    return y[:1, :1]


def speedups(
    contenders: Mapping[str, Sequence[Call]], device: torch.device, seconds: float
) -> dict[str, Any]:
    """Each contender against the faster of `stock` and `turned`, with its noise, and `stock_ms`.

    On a GPU each is a graph of a few milliseconds.
    """
    guess_ms, nothing = (
        median_ms(contenders["stock"][:1], device, 3)[0],
        {"x": torch.empty(0, device=device)},
    )
    length, graphs, lengths = (
        min(_GRAPH_MS / guess_ms, _LONGEST_GRAPH) if device.type == "cuda" else 1,
        [],
        [],
    )
    for calls in contenders.values():
        calls[0]()
        turns = [*calls] * math.ceil(length / len(calls))
        graphs.append(partial(replayed(partial(_in_turn, turns), nothing), nothing))
        lengths.append(len(turns))
    rounds = zip(contenders, lengths, sustained_ms(graphs, device, seconds), strict=True)
    times = {name: [ms / count for ms in found] for name, count, found in rounds}
    stock = min(times.pop("stock"), times.pop("turned"), key=statistics.median)
    row = {"stock_ms": statistics.median(stock)}
    for name, ours in times.items():
        ratios = [theirs / ms for theirs, ms in zip(stock, ours, strict=True)]
        row |= {
            name: statistics.median(ratios),
            f"{name}_noise": (max(ratios) / min(ratios) - 1) / 2,
        }
    return row

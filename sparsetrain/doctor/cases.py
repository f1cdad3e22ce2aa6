"""A small case for each family of kernels, beside its fp64 reference. No size is a whole number of tiles."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain import ops
from sparsetrain.compress import gptq
from sparsetrain.compress.grid import Grid, Scheme, spanning_grid
from sparsetrain.doctor.trial import Comparison, Trial, compare
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.ops.ffn.decoding import decoding_ffn
from sparsetrain.ops.ffn.dense import dense_ffn
from sparsetrain.ops.gram import packed
from sparsetrain.ops.packed import expanded

_HIDDEN = 72
_FEW_FIRE, _MOST_FIRE = -12, 2
_PRUNED = (
    0.5,
    0.5,
    0.3,
    0.02,
    0.0,
    1.0,
)  # rows that need each of the three layers, and padding for long gaps
_GRAM_ERROR = 2e-5


def _block(trial: Trial, offsets: list[int], neurons: int) -> list[Tensor]:
    """x, gate, up and down. Each token's offset shifts its gate products, which are exact: all agree on what fires."""
    x, gate = trial.signs(len(offsets), _HIDDEN), trial.signs(neurons, _HIDDEN)
    x[:, 0], gate[:, 0] = torch.tensor(offsets), 1
    return [
        x,
        gate / 8,
        trial.normal(neurons, _HIDDEN, spread=1 / 32),
        trial.normal(_HIDDEN, neurons, spread=1 / 16),
    ]


def _step(ffn: Callable[..., ops.FfnOutput], block: list[Tensor], dy: Tensor) -> dict[str, Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in block]
    y, l1, firing = ffn(*leaves)[:3]
    gradients = torch.autograd.grad([y, l1], leaves, [dy, torch.full_like(l1, len(dy) / 128)])
    names = (f"the gradient of {name}" for name in ("x", "gate", "up", "down"))
    return {"y": y, "l1": l1, "firing": firing} | dict(zip(names, gradients, strict=True))


def sparse_ffn(trial: Trial) -> Iterator[Comparison]:
    """The early tokens' entries are kept for backward. The late ones fire too much for that, and are recomputed."""
    block = _block(trial, [_FEW_FIRE] * 128 + [_MOST_FIRE] * 120, 136)
    dy = trial.normal(*block[0].shape, spread=1 / 8)
    found, exact = (
        _step(ops.sparse_ffn, [*map(trial.put, block)], trial.put(dy)),
        _step(dense_ffn, block, dy),
    )
    for name, value in found.items():
        yield compare(name, value, exact[name], 0 if name == "firing" else 2 * trial.rounding)


@torch.no_grad()
def few_token_ffn(trial: Trial) -> Iterator[Comparison]:
    for tokens in (1, 5):
        block = _block(trial, [_FEW_FIRE // 2] * tokens, 38)
        x, *weights = map(trial.put, block)
        y = decoding_ffn(x, [*weights, None, None, None], sparse=True)
        yield compare(f"y of {tokens} token(s)", y, dense_ffn(*block).y, 2 * trial.rounding)


def gram(trial: Trial) -> Iterator[Comparison]:
    """Deep enough for the tiles to be split among multiprocessors."""
    x = trial.normal(1100, 264)
    yield compare("XᵀX", ops.gram(trial.put(x), path="triangle"), x.T @ x, _GRAM_ERROR)


def gram_from_twell(trial: Trial) -> Iterator[Comparison]:
    """Light tokens add their pairs, and heavy ones become dense rows."""
    x = trial.sparse(10, 141, (0.0, 0.02, 0.06, 0.3, 1.0))
    twell = packed(trial.put(x))
    yield compare("the packed matrix", twell.to_dense(), x, 0)
    yield compare("XᵀX", ops.gram(twell), x.T @ x, _GRAM_ERROR)


def strassen(trial: Trial) -> Iterator[Comparison]:
    a, b = trial.normal(250, 251), trial.normal(251, 247)
    yield compare(
        "a b", ops.matmul(trial.put(a), trial.put(b), path="strassen"), a @ b, 4 * trial.rounding
    )


def gptq_columns(trial: Trial) -> Iterator[Comparison]:
    """Each code must be the nearest to its weight plus the feedback from the codes before it.

    Another solver's codes would not do as a reference: one tie that rounds the other way changes the rest of its row.
    """
    weight, x, scheme = trial.normal(13, 160).float(), trial.normal(200, 160), Scheme(4, 32)
    grid, factor = (
        spanning_grid(weight, scheme),
        gptq.factorize((x.T @ x).float(), 0.01, act_order=True),
    )
    assert factor is not None
    its_grid = Grid(*(part.to(trial.device) for part in grid))
    its_factor = factor._replace(
        order=factor.order.to(trial.device), feedback=factor.feedback.to(trial.device)
    )
    codes = gptq.solve(weight.to(trial.device), its_grid, its_factor, scheme).cpu()
    errors = (weight - grid.decode(codes)).double()[:, factor.order]
    targets = weight + (errors @ factor.feedback.double().triu(1).T)[:, factor.order.argsort()]
    steps = (targets / grid.scales.repeat_interleave(scheme.group_size, 1)).clamp(*scheme.codes)
    yield Comparison("the codes", float(((codes - steps).abs().max() - 0.5).clamp(min=0)), 1e-3)


def spmm(trial: Trial) -> Iterator[Comparison]:
    weight, x, bias = trial.sparse(270, 200, _PRUNED), trial.normal(5, 200), trial.normal(270)
    y = ops.spmm(
        trial.put(x), ThreeLayer.from_dense(trial.put(weight)), trial.put(bias), path="sparse"
    )
    yield compare("y", y, F.linear(x, weight, bias), trial.rounding)


def spmspv(trial: Trial, by_column: bool = False) -> Iterator[Comparison]:
    weight, x, bias = trial.sparse(70, 1032, _PRUNED).T, trial.normal(1, 70), trial.normal(1032)
    stored = (
        trial.put(weight.T).T if by_column else RlcCsc.from_dense(trial.put(weight.contiguous()))
    )
    y = ops.spmspv(trial.put(x), stored, 0.5, trial.put(bias), path="sparse")
    yield compare("y", y, F.linear(x * (x.abs() > 0.5), weight, bias), trial.rounding)


def expand(trial: Trial, form: type[ThreeLayer] | type[RlcCsc]) -> Iterator[Comparison]:
    weight = trial.sparse(1100, 100, _PRUNED)
    weight[40:300, :50] = 0
    yield compare("the weight", expanded(form.from_dense(trial.put(weight))), weight, 0)


def attention(trial: Trial) -> Iterator[Comparison]:
    """Two query heads share each head of the cache, which is long enough to be cut into spans."""
    from sparsetrain.kernels.decode.attend import attend

    query, keys, values = (
        trial.normal(2, 4, 1, 64),
        trial.normal(2, 2, 100, 64),
        trial.normal(2, 2, 100, 64),
    )
    mask = (torch.arange(100) >= torch.tensor([[0], [40]])) & (torch.arange(100) < 90)
    found = attend(
        trial.put(query), trial.put(keys), trial.put(values), mask.to(trial.device), 1 / 8
    )
    scores = (query @ keys.repeat_interleave(2, 1).mT / 8).masked_fill(
        ~mask[:, None, None], -torch.inf
    )
    yield compare(
        "the output",
        found,
        (scores.softmax(-1) @ values.repeat_interleave(2, 1))[:, :, 0],
        trial.rounding,
    )

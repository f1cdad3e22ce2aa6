"""Blocks that are prepared for decoding, from the cases of `ffn_cases`, and the bound on their error."""

import torch
import torch.nn.functional as F
from ffn_cases import textbook

from sparsetrain.nn import SparseFFN


def prepared(case, path="sparse"):
    (neurons, hidden), gated, bias = case["up"].shape, case["gate"] is not None, "down_bias" in case
    block = SparseFFN(hidden, neurons, gated=gated, bias=bias, path=path, device="meta")
    names = {f"{layer}_proj.weight": layer for layer in ("gate", "up", "down")}
    names |= {f"{layer}_proj.bias": f"{layer}_bias" for layer in ("gate", "up", "down")}
    block.load_state_dict(
        {name: case[names[name]].detach().clone() for name in block.state_dict()}, assign=True
    )
    block.prepare_for_decoding()
    return block


@torch.no_grad()
def assert_right(y, case):
    """The worst row is within twice torch's own error at the same precision, or one rounding step."""
    exact = textbook(**{name: None if t is None else t.double() for name, t in case.items()})[0]
    rounded = textbook(**case)[0]
    assert (y.shape, y.dtype) == (rounded.shape, rounded.dtype)
    error, torchs, size = (
        rows.norm(dim=-1).max().item() for rows in (y - exact, rounded - exact, exact)
    )
    assert error <= max(
        2 * torchs, torch.finfo(y.dtype).eps * size * (1 if y.element_size() == 2 else 8)
    )


@torch.no_grad()
def assert_decodes(case):
    assert_right(prepared(case)(case["x"]), case)


@torch.no_grad()
def assert_reads_only_fired_rows(case):
    block = prepared(case)
    silent = (F.linear(case["x"], case["gate"], case.get("gate_bias")) <= 0).all(0)
    assert silent.any() and not silent.all()
    block.up_proj.weight[silent] = block.down_proj.weight[:, silent] = torch.nan
    assert_right(block(case["x"]), case)

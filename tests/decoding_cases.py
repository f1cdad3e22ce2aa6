"""`SparseFFN` modules prepared for decoding, built from `ffn_cases`, and checks of their output."""

import torch
import torch.nn.functional as F
from ffn_cases import in_fp64, largest_row_norm, reference_ffn

from sparsetrain.nn import SparseFFN


def make_decoding_ffn(case, path="sparse"):
    """Return a `SparseFFN` with copies of the case's weights, prepared for decoding."""
    neurons, hidden = case["up"].shape
    ffn = SparseFFN(
        hidden,
        neurons,
        gated=case["gate"] is not None,
        bias="down_bias" in case,
        activation=case.get("activation", "relu"),
        path=path,
        device="meta",
    )
    case_names = {}
    for layer in ("gate", "up", "down"):
        case_names[f"{layer}_proj.weight"] = layer
        case_names[f"{layer}_proj.bias"] = f"{layer}_bias"
    state = {name: case[case_names[name]].detach().clone() for name in ffn.state_dict()}
    ffn.load_state_dict(state, assign=True)
    ffn.prepare_for_decoding()
    return ffn


@torch.no_grad()
def assert_output_matches(y, case):
    """Assert that y's worst row is within twice PyTorch's error, or within a rounding step."""
    exact = reference_ffn(**in_fp64(case))[0]
    stock = reference_ffn(**case)[0]
    assert (y.shape, y.dtype) == (stock.shape, stock.dtype)
    rounding_steps = 1 if y.element_size() == 2 else 8
    rounding = torch.finfo(y.dtype).eps * largest_row_norm(exact) * rounding_steps
    assert largest_row_norm(y - exact) <= max(2 * largest_row_norm(stock - exact), rounding)


@torch.no_grad()
def assert_decodes(case):
    """Assert that an FFN prepared for decoding gives the right y for the case."""
    assert_output_matches(make_decoding_ffn(case)(case["x"]), case)


@torch.no_grad()
def assert_reads_only_fired_rows(case):
    """Assert that y stays right when the weights of all neurons that did not fire are NaN."""
    ffn = make_decoding_ffn(case)
    silent = (F.linear(case["x"], case["gate"], case.get("gate_bias")) <= 0).all(0)
    assert silent.any() and not silent.all()
    ffn.up_proj.weight[silent] = torch.nan
    ffn.down_proj.weight[:, silent] = torch.nan
    assert_output_matches(ffn(case["x"]), case)

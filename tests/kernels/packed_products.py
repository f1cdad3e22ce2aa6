"""A program that runs one kernel for packed weights on ragged shapes, and says how far it came."""

import sys

import torch

from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.ops import spmm
from sparsetrain.ops.packed import expanded, kernel_unsupported_reason
from sparsetrain.ops.spmspv import host_threshold, tallied_spmspv

LAYERS = [(1100, 700, 0.5), (2056, 333, 0.7), (7, 100, 0.0), (1024, 2100, 0.9), (200, 520, 0.6)]
PACKERS = {
    "three-layer": ThreeLayer.from_dense,
    "rlc-csc": RlcCsc.from_dense,
    "columns": lambda w: w.T.contiguous().T,
}

form, path = sys.argv[1:]
device = torch.device("cuda")
assert not kernel_unsupported_reason(device, torch.bfloat16)
torch.manual_seed(0)
for rows, columns, zeros in LAYERS:
    print(rows, columns, zeros, flush=True)
    weight = (torch.randn(rows, columns) * (torch.rand(rows, columns) >= zeros)).to(
        device, torch.bfloat16
    )
    packed, bias, tally = (
        PACKERS[form](weight),
        weight[:, 0].clone(),
        torch.zeros(2, dtype=torch.long, device=device),
    )
    if (
        path == "expand"
    ):  # without the product that follows: cuBLAS's own kernels can crash under the race check
        assert torch.equal(expanded(packed), weight)
        continue
    for tokens in (2, 20) if form == "three-layer" else (2,):
        x = torch.randn(tokens, columns).to(weight)
        masked = x * (x.abs() > 0.5)
        if form == "three-layer":
            found = spmm(masked, packed, bias, path=path)
        else:
            found = tallied_spmspv(x, packed, host_threshold(0.5), bias, tally, path)
        wanted = masked.float() @ weight.float().T + bias
        assert (found - wanted).norm() < 0.01 * wanted.norm()

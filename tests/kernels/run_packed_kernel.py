"""Run one kernel for packed weights on ragged shapes, as the program that test_sanitizer.py checks.

    python run_packed_kernel.py {three-layer,rlc-csc,columns,int4} {sparse,expand}

Each layer is printed before it runs, so the output shows where a crash happened.
"""

import sys

import torch

from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.ops import spmm
from sparsetrain.ops.int4 import thresholded_int4_linear
from sparsetrain.ops.packed import kernel_unsupported_reason
from sparsetrain.ops.spmspv import host_threshold, spmspv_with_counts
from sparsetrain.ops.weight_formats import expand_weight

# Each is (rows, columns, sparsity).
LAYERS = [(1100, 700, 0.5), (2056, 333, 0.7), (7, 100, 0.0), (1024, 2100, 0.9), (200, 520, 0.6)]
# Each is (rows, columns, group size, whether there are zero points).
INT4_LAYERS = [(1100, 672, 96, True), (7, 32, 32, True), (9000, 2176, 128, False)]
PACKERS = {
    "three-layer": ThreeLayer.from_dense,
    "rlc-csc": RlcCsc.from_dense,
    "columns": lambda weight: weight.T.contiguous().T,
}


def check_layer(weight, weight_format, path):
    packed = PACKERS[weight_format](weight)
    if path == "expand":
        # The GEMM that would follow is left out, since cuBLAS can crash under the race check.
        assert torch.equal(expand_weight(packed), weight)
        return

    bias = weight[:, 0].clone()
    input_counts = torch.zeros(2, dtype=torch.long, device=weight.device)
    for tokens in (2, 20, 70) if weight_format == "three-layer" else (2,):
        x = torch.randn(tokens, weight.shape[1]).to(weight)
        masked = x * (x.abs() > 0.5)
        if weight_format == "three-layer":
            y = spmm(masked, packed, bias, path=path)
        else:
            y = spmspv_with_counts(x, packed, host_threshold(0.5), bias, input_counts, path)
        expected = masked.float() @ weight.float().T + bias
        assert (y - expected).norm() < 0.01 * expected.norm()


def check_int4_layer(rows, columns, group_size, has_zero_points, path, device):
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    scales = torch.randn(rows, columns // group_size).bfloat16()
    zero_points = torch.randint(16, scales.shape, dtype=torch.uint8) if has_zero_points else None
    by_row = QuantizedMatrix.from_codes(codes, 4, scales, zero_points)
    weight = by_row.to_dense()
    packed = Int4Columns.from_rows(by_row).to(device)
    if path == "expand":
        assert torch.equal(expand_weight(packed).cpu(), weight)
        return

    bias = weight[:, 0].clone()
    input_counts = torch.zeros(2, dtype=torch.long, device=device)
    for tokens, threshold in ((1, 0), (1, 0.5), (11, 0), (70, 0)):
        x = torch.randn(tokens, columns).bfloat16()
        on_host = host_threshold(threshold) if threshold else None
        y = thresholded_int4_linear(x.to(device), packed, on_host, bias.to(device), input_counts)
        expected = (x * (x.abs() > threshold)).float() @ weight.float().T + bias
        assert (y.cpu() - expected).norm() < 0.01 * expected.norm()


def main(weight_format, path):
    device = torch.device("cuda")
    assert not kernel_unsupported_reason(device, torch.bfloat16)
    torch.manual_seed(0)
    if weight_format == "int4":
        for layer in INT4_LAYERS:
            print(*layer, flush=True)
            check_int4_layer(*layer, path, device)
        return
    for rows, columns, sparsity in LAYERS:
        print(rows, columns, sparsity, flush=True)
        weight = torch.randn(rows, columns) * (torch.rand(rows, columns) >= sparsity)
        check_layer(weight.to(device, torch.bfloat16), weight_format, path)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A small test case for each family of kernels, with its fp64 reference.

A case draws its inputs from a `CaseInputs`, runs an op, and yields a `Comparison` for each result.
No size is a whole number of tiles, so that the kernels' edge handling runs too.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain import ops
from sparsetrain.compress.quantization import gptq
from sparsetrain.compress.quantization.grid import (
    QuantizationGrid,
    QuantizationScheme,
    min_max_grid,
)
from sparsetrain.compress.reconstruction import factorize
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.ops import fp8
from sparsetrain.ops.ffn.decoding import decoding_ffn
from sparsetrain.ops.ffn.dense import dense_ffn
from sparsetrain.ops.ffn.quantized import quantized_hidden
from sparsetrain.ops.gram import pack_twell, rounded_gram
from sparsetrain.ops.int4 import thresholded_int4_linear
from sparsetrain.ops.quantized import quantized_linear
from sparsetrain.ops.rms_norm import residual_and_norm
from sparsetrain.ops.rope import apply_rope, split_and_rotate
from sparsetrain.ops.thresholds import host_threshold
from sparsetrain.ops.weight_formats import expand_weight
from sparsetrain.optim.matrix_optimizer import BlockBatch
from sparsetrain.optim.muon import look_ahead

# Accumulation in fp32 loses more than fp32's epsilon, so no epsilon is taken to be below this.
_MIN_EPSILON = 1e-5
_MAX_GRAM_ERROR = 2e-5

_FFN_HIDDEN = 72
# Gate biases at which few of a token's neurons fire, and at which most do.
_SPARSE_BIAS = -12
_DENSE_BIAS = 2
# The rows of a pruned weight take these densities in turn. Among them are rows that need each layer
# of the three-layer format, and rows whose long gaps need padding.
_PRUNED_DENSITIES = (0.5, 0.5, 0.3, 0.02, 0.0, 1.0)


class CaseInputs:
    """A seeded source of inputs for a case that runs on `device` in `dtype`.

    Inputs are drawn on the CPU, so every machine gets the same ones. They are fp64 tensors whose
    values `dtype` holds exactly, so the reference and the kernel start from equal numbers.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.epsilon = max(torch.finfo(dtype).eps, _MIN_EPSILON)
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        """Draw Gaussian values."""
        return (torch.randn(shape, generator=self._generator) * std).to(self.dtype).double()

    def ternary(self, *shape: int) -> Tensor:
        """Draw values from −1, 0 and 1."""
        return torch.randint(-1, 2, shape, generator=self._generator).double()

    def codes(self, bits: int, *shape: int) -> Tensor:
        """Draw unsigned integers of so many bits, as uint8."""
        return torch.randint(2**bits, shape, generator=self._generator, dtype=torch.uint8)

    def sparse(self, rows: int, columns: int, densities: tuple[float, ...]) -> Tensor:
        """Draw a sparse Gaussian matrix whose rows take `densities` in turn."""
        row_densities = torch.tensor(densities)[torch.arange(rows) % len(densities), None]
        values = self.normal(rows, columns)
        return values * (torch.rand(rows, columns, generator=self._generator) < row_densities)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Return a copy of `tensor` on the device and in the dtype under test."""
        return tensor.detach().to(self.device, self.dtype, copy=True)


class Comparison(NamedTuple):
    """The error in one named result of a case, and the most that is allowed."""

    name: str
    error: float
    limit: float

    @property
    def error_over_limit(self) -> float:
        """A number that is above 1 if the result is wrong, and is never NaN."""
        if self.error == 0:
            return 0.0
        if self.limit == 0 or not math.isfinite(self.error):
            return math.inf
        return self.error / self.limit


def compare(name: str, result: Tensor, reference: Tensor, limit: float) -> Comparison:
    """Compare by the norm of the worst row's error, over that of the reference's largest row."""
    if result.shape != reference.shape:
        return Comparison(name, math.inf, limit)
    result = torch.atleast_2d(result.detach().cpu().double())
    reference = torch.atleast_2d(reference.detach().cpu().double())
    error = (result - reference).norm(dim=-1).max() / reference.norm(dim=-1).max()
    return Comparison(name, float(error), limit)


def _ffn_operands(inputs: CaseInputs, token_biases: list[int], neurons: int) -> list[Tensor]:
    """Return x, gate, up and down, with one token for each of `token_biases`.

    A token's bias shifts all its gate pre-activations. Those are small multiples of 1/8, which are
    exact in every dtype, so the kernels and the reference agree on which neurons fire.
    """
    x = inputs.ternary(len(token_biases), _FFN_HIDDEN)
    gate = inputs.ternary(neurons, _FFN_HIDDEN)
    x[:, 0] = torch.tensor(token_biases)
    gate[:, 0] = 1
    up = inputs.normal(neurons, _FFN_HIDDEN, std=1 / 32)
    down = inputs.normal(_FFN_HIDDEN, neurons, std=1 / 16)
    return [x, gate / 8, up, down]


def _ffn_forward_backward(
    ffn: Callable[..., ops.FfnOutput], operands: list[Tensor], dy: Tensor, activation: str
) -> dict[str, Tensor]:
    """Return the outputs and the gradients of `ffn`, by the names that messages give them."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    y, l1, firing = ffn(*leaves, activation=activation)[:3]
    gradients = torch.autograd.grad([y, l1], leaves, [dy, torch.full_like(l1, len(dy) / 128)])
    results = {"y": y, "l1": l1, "firing": firing}
    for name, gradient in zip(("x", "gate", "up", "down"), gradients, strict=True):
        results[f"the gradient of {name}"] = gradient
    return results


def sparse_ffn(inputs: CaseInputs, activation: str = "relu") -> Iterator[Comparison]:
    """Check the sparse FFN's forward and backward passes.

    The early tokens' entries are saved for backward. The late tokens fire too much for that, so
    their entries are recomputed.
    """
    operands = _ffn_operands(inputs, [_SPARSE_BIAS] * 128 + [_DENSE_BIAS] * 120, neurons=136)
    dy = inputs.normal(*operands[0].shape, std=1 / 8)
    device_operands = [inputs.to_device(operand) for operand in operands]
    results = _ffn_forward_backward(
        ops.sparse_ffn, device_operands, inputs.to_device(dy), activation
    )
    references = _ffn_forward_backward(dense_ffn, operands, dy, activation)
    for name, result in results.items():
        limit = 0 if name == "firing" else 2 * inputs.epsilon
        yield compare(name, result, references[name], limit)


@torch.no_grad()
def few_token_ffn(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check the FFN that decoding uses, with one token and with several, and both activations."""
    for tokens, activation in itertools.product((1, 5), ("relu", "relu2")):
        operands = _ffn_operands(inputs, [_SPARSE_BIAS // 2] * tokens, neurons=38)
        x, *weights = map(inputs.to_device, operands)
        no_biases = [None, None, None]
        y = decoding_ffn(x, [*weights, *no_biases], sparse=True, activation=activation)
        reference = dense_ffn(*operands, activation=activation).y
        yield compare(f"y of {tokens} token(s), {activation}", y, reference, 2 * inputs.epsilon)


def gram(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check XᵀX, with so many tokens that its tiles are split along K among the SMs."""
    x = inputs.normal(1100, 264)
    yield compare("XᵀX", ops.gram(inputs.to_device(x), path="triangle"), x.T @ x, _MAX_GRAM_ERROR)
    # Muon's form. Its tile off the diagonal is not split, since K is short.
    a = inputs.normal(512, 512).tril()
    a += a.tril(-1).T
    polynomial = rounded_gram(inputs.to_device(a)[None], beta=-8.0)[0]
    yield compare("A² − 8 A in 16 bits", polynomial, a @ a - 8 * a, 2 * inputs.epsilon)


def gram_from_twell(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check XᵀX from TwELL, where sparse tokens add their pairs and others become dense rows."""
    x = inputs.sparse(10, 141, (0.0, 0.02, 0.06, 0.3, 1.0))
    twell = pack_twell(inputs.to_device(x))
    yield compare("the packed matrix", twell.to_dense(), x, 0)
    yield compare("XᵀX", ops.gram(twell), x.T @ x, _MAX_GRAM_ERROR)


def strassen(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check one level of Strassen's GEMM."""
    a = inputs.normal(250, 251)
    b = inputs.normal(251, 247)
    result = ops.matmul(inputs.to_device(a), inputs.to_device(b), path="strassen")
    yield compare("a b", result, a @ b, 4 * inputs.epsilon)


def gptq_columns(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check that each GPTQ code is the nearest to its weight plus the earlier columns' feedback.

    Another solver's codes would not do as a reference, because one tie that rounds the other way
    changes the rest of its row.
    """
    weight = inputs.normal(13, 160).float()
    x = inputs.normal(200, 160)
    scheme = QuantizationScheme(4, 32)
    grid = min_max_grid(weight, scheme)
    factor = factorize((x.T @ x).float(), 0.01, act_order=True)
    assert factor is not None

    device = inputs.device
    device_grid = QuantizationGrid(*(tensor.to(device) for tensor in grid))
    device_factor = factor._replace(
        order=factor.order.to(device), feedback=factor.feedback.to(device)
    )
    codes = gptq.solve(weight.to(device), device_grid, device_factor, scheme).cpu()

    # From the solver's own errors, work out in fp64 the value that each code had to round.
    errors = (weight - grid.dequantize(codes)).double()[:, factor.order]
    targets = weight + (errors @ factor.feedback.double().triu(1).T)[:, factor.order.argsort()]
    scales = grid.scales.repeat_interleave(scheme.group_size, 1)
    unrounded_codes = (targets / scales).clamp(*scheme.code_range)
    past_half_a_step = ((codes - unrounded_codes).abs().max() - 0.5).clamp(min=0)
    yield Comparison("the codes", float(past_half_a_step), 1e-3)


def muon_momentum(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check Muon's momentum and its look-ahead, which a GPU rounds to bf16."""
    gradient, start = inputs.normal(2, 1, 37, 61)
    momentum = inputs.to_device(start).float()
    mask = momentum.new_ones(1, 1, 1)
    x = look_ahead(
        BlockBatch({"momentum_buffer": momentum}, inputs.to_device(gradient), mask), 0.75
    )
    expected = 0.75 * start + 0.25 * gradient
    yield compare("the momentum", momentum, expected, 1e-6)
    yield compare("the look-ahead", x, 0.75 * expected + 0.25 * gradient, 2**-7)


def training_layer(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check RoPE, with QK-norm and without it, and RMSNorm, all forward and backward."""
    qkv = inputs.normal(2, 9, 5, 24)
    cos, sin = inputs.normal(2, 1, 9, 24)
    gains = inputs.normal(2, 24)
    eps = 1e-5

    def results(function: Callable[..., Any], operands: list[Tensor]) -> list[Tensor]:
        leaves = [operand.detach().requires_grad_() for operand in operands]
        outputs = torch.cat(function(*leaves), 2)
        d_outputs = qkv.flip(0).repeat(1, 1, outputs.shape[2] // qkv.shape[2], 1).to(outputs)
        return [outputs, *torch.autograd.grad(outputs, leaves, d_outputs)]

    def plain_rope(qkv: Tensor, *gains: Tensor) -> list[Tensor]:
        q, k, v = qkv.split([3, 1, 1], 2)
        if gains:
            q, k = F.rms_norm(q, [24], gains[0], eps), F.rms_norm(k, [24], gains[1], eps)
        return [*apply_rope(q, k, cos, sin), v]

    def fused_rope(qkv: Tensor, *gains: Tensor) -> tuple[Tensor, ...]:
        return split_and_rotate(qkv, 3, (cos.to(qkv), sin.to(qkv)), list(gains), eps)

    for name, fused, plain, operands in (
        ("RoPE", fused_rope, plain_rope, [qkv]),
        ("QK-norm", fused_rope, plain_rope, [qkv, *gains]),
        (
            "RMSNorm",
            lambda x, gain: residual_and_norm(x, gain, eps),
            lambda x, gain: (x, F.rms_norm(x, [24], gain, eps)),
            [qkv, gains[0]],
        ),
    ):
        actual = results(fused, [inputs.to_device(operand) for operand in operands])
        for result, reference in zip(actual, results(plain, operands), strict=True):
            yield compare(name, result, reference, 2 * inputs.epsilon)


def fp8_linear(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check an FP8 Linear layer's gradients, on numbers that FP8 holds exactly."""
    x, weight, dy = inputs.ternary(144, 48), inputs.ternary(80, 48), inputs.ternary(144, 80)
    leaves = [inputs.to_device(operand).requires_grad_() for operand in (x, weight)]
    y = fp8.fp8_linear(leaves[0], leaves[1:])
    dx, d_weight = torch.autograd.grad(y, leaves, inputs.to_device(dy))
    yield compare("the gradient of x", dx, dy @ weight, 0)
    yield compare("the weight's gradient", d_weight, dy.T @ x, 0)


def spmm(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check SpMM with a three-layer weight and a bias."""
    weight = inputs.sparse(270, 200, _PRUNED_DENSITIES)
    x = inputs.normal(5, 200)
    bias = inputs.normal(270)
    packed_weight = ThreeLayer.from_dense(inputs.to_device(weight))
    y = ops.spmm(inputs.to_device(x), packed_weight, inputs.to_device(bias), path="sparse")
    yield compare("y", y, F.linear(x, weight, bias), inputs.epsilon)


def spmspv(inputs: CaseInputs, by_column: bool = False) -> Iterator[Comparison]:
    """Check SpMSpV with an RLC-CSC weight or, if `by_column`, a dense column-major one."""
    weight = inputs.sparse(70, 1032, _PRUNED_DENSITIES).T
    x = inputs.normal(1, 70)
    bias = inputs.normal(1032)
    threshold = 0.5
    device_weight: Tensor | RlcCsc
    if by_column:
        device_weight = inputs.to_device(weight.T).T
    else:
        device_weight = RlcCsc.from_dense(inputs.to_device(weight.contiguous()))
    y = ops.spmspv(
        inputs.to_device(x), device_weight, threshold, inputs.to_device(bias), path="sparse"
    )
    yield compare("y", y, F.linear(x * (x.abs() > threshold), weight, bias), inputs.epsilon)


def expand(
    inputs: CaseInputs, weight_format: type[ThreeLayer] | type[RlcCsc]
) -> Iterator[Comparison]:
    """Check that a weight in `weight_format` expands to exactly the dense weight."""
    weight = inputs.sparse(1100, 100, _PRUNED_DENSITIES)
    weight[40:300, :50] = 0  # long runs of zeros within columns
    packed_weight = weight_format.from_dense(inputs.to_device(weight))
    yield compare("the weight", expand_weight(packed_weight), weight, 0)


def _quantized_to_device(weight: QuantizedMatrix, inputs: CaseInputs) -> QuantizedMatrix:
    return dataclasses.replace(weight.to(inputs.device), scales=inputs.to_device(weight.scales))


def quantized(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check the GEMV, the GEMM and expanding, for 4 bits with zero points and 8 bits without.

    With 8 bits in groups of 32, the GEMM takes tiles of bytes, and larger ones for 20 tokens.
    """
    for bits, group_size, token_counts in ((4, 32, (1, 5)), (8, 24, (1, 5)), (8, 32, (5, 20))):
        scheme = f"{bits} bits and groups of {group_size}"
        codes = inputs.codes(bits, 45, 1056)
        scales = inputs.normal(45, 1056 // group_size, std=2.0**-bits)
        zero_points = inputs.codes(bits, *scales.shape) if bits == 4 else None
        weight = QuantizedMatrix.from_codes(codes, bits, scales, zero_points)
        dense = weight.to_dense()
        weight = _quantized_to_device(weight, inputs)
        rounded = dense.to(inputs.dtype)
        yield compare(f"the weight in {scheme}", expand_weight(weight), rounded, 0)

        bias = inputs.normal(45)
        for tokens in token_counts:
            x = inputs.normal(tokens, 1056)
            y = quantized_linear(inputs.to_device(x), weight, inputs.to_device(bias))
            name = f"y of {tokens} token(s) in {scheme}"
            yield compare(name, y, F.linear(x, dense, bias), inputs.epsilon)


def quantized_ffn(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check one token's hidden activations from a 4-bit gate and the fired rows of up."""
    scales = inputs.normal(2 * 45, 33, std=1 / 256)
    weight = QuantizedMatrix.from_codes(inputs.codes(4, 2 * 45, 33 * 32), 4, scales, None)
    x = inputs.normal(1, 33 * 32)
    bias = inputs.normal(2 * 45)
    gate, up = F.linear(x, weight.to_dense(), bias).chunk(2, 1)
    weight = _quantized_to_device(weight, inputs)
    h = quantized_hidden(inputs.to_device(x), weight, inputs.to_device(bias), squared=False)
    yield compare("h", h, gate.relu() * up, 2 * inputs.epsilon)


def int4_columns(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check the thresholded GEMV, the GEMM and expanding, for 4 bits with zero points by column."""
    scales = inputs.normal(270, 5, std=1 / 16)
    codes = inputs.codes(4, 270, 5 * 96)
    by_row = QuantizedMatrix.from_codes(codes, 4, scales, inputs.codes(4, *scales.shape))
    dense = by_row.to_dense().to(inputs.dtype).double()
    by_row = _quantized_to_device(by_row, inputs)
    weight = Int4Columns.from_rows(by_row)
    yield compare("the weight", expand_weight(weight), dense, 0)

    bias = inputs.normal(270)
    threshold = 0.5
    for tokens in (1, 5):
        x = inputs.normal(tokens, dense.shape[1])
        y = thresholded_int4_linear(
            inputs.to_device(x), weight, host_threshold(threshold), inputs.to_device(bias), None
        )
        reference = F.linear(x * (x.abs() > threshold), dense, bias)
        yield compare(f"y of {tokens} token(s)", y, reference, inputs.epsilon)


def attention(inputs: CaseInputs) -> Iterator[Comparison]:
    """Check decoding attention, with two query heads to a KV head and a cache of several spans."""
    # This module needs Triton, which may be missing.
    from sparsetrain.kernels.decode.attend import attend

    query = inputs.normal(2, 4, 1, 64)  # [batch, heads, 1, head size]
    keys = inputs.normal(2, 2, 100, 64)  # [batch, KV heads, positions, head size]
    values = inputs.normal(2, 2, 100, 64)
    # The second sequence is padded on the left, and the end of the cache is unused.
    positions = torch.arange(100)
    mask = (positions >= torch.tensor([[0], [40]])) & (positions < 90)
    result = attend(
        inputs.to_device(query),
        inputs.to_device(keys),
        inputs.to_device(values),
        mask.to(inputs.device),
        1 / 8,
    )

    scores = query @ keys.repeat_interleave(2, 1).mT / 8
    scores = scores.masked_fill(~mask[:, None, None], -torch.inf)
    reference = (scores.softmax(-1) @ values.repeat_interleave(2, 1))[:, :, 0]
    yield compare("the output", result, reference, inputs.epsilon)

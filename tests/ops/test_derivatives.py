"""Second and forward-mode derivatives of every op with a custom gradient are right, or raise."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models.tiny import run_stock, tiny_model
from torch.autograd import forward_ad, functional
from torch.testing import assert_close

from sparsetrain import FallbackWarning, UserError, ops
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.formats.int4_columns import Int4Columns
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.models import patch
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops import cast_cache
from sparsetrain.ops.linear_cross_entropy import linear_cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore::sparsetrain.FallbackWarning")


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


X = normal(0, 6, 16)
DIRECTION = normal(1, 6, 16)
GATE = normal(2, 24, 16)
UP = normal(3, 24, 16)
DOWN = normal(4, 16, 24)
BIAS = normal(5, 24)
PRUNED = UP * (GATE > 0)
MASK = torch.arange(6) != 2


def with_l1(output):
    return output.y + output.l1


def dense(h, mask=slice(None)):
    return h @ DOWN.T + h[mask].abs().sum(1).mean()


def twice(ffn):
    """Use x as input and in a weight, so that one argument is computed from another."""
    return lambda x: ffn(x, GATE + x[0])


# Each op beside the plain PyTorch that it stands for.
OPS = {
    "gated": (
        lambda x: with_l1(ops.sparse_ffn(x, GATE, UP, DOWN, up_bias=BIAS, mask=MASK)),
        lambda x: dense((x @ GATE.T).relu() * (x @ UP.T + BIAS), MASK),
    ),
    "squared": (
        lambda x: with_l1(ops.sparse_ffn(x, None, UP, DOWN, up_bias=BIAS, activation="relu2")),
        lambda x: dense((x @ UP.T + BIAS).relu().square()),
    ),
    "weights": (
        twice(lambda x, gate: with_l1(ops.sparse_ffn(x, gate, gate, DOWN))),
        twice(lambda x, gate: dense((x @ gate.T).relu() * (x @ gate.T))),
    ),
    "only down": (
        lambda x: ops.sparse_ffn(X, None, UP, DOWN * x[0, :, None]).y,
        lambda x: (X @ UP.T).relu() @ (DOWN * x[0, :, None]).T,
    ),
    "spmm": (
        lambda x: ops.spmm(x, THREE_LAYER, BIAS),
        lambda x: F.linear(x, PRUNED, BIAS),
    ),
    "spmspv": (
        lambda x: ops.spmspv(x, RLC_CSC, 0.5, BIAS),
        lambda x: F.linear(x * (x.abs() > 0.5), PRUNED, BIAS),
    ),
    "matmul": (lambda x: ops.matmul(x, x.T), lambda x: x @ x.T),
}
THREE_LAYER = ThreeLayer.from_dense(PRUNED)
RLC_CSC = RlcCsc.from_dense(PRUNED)


def dual_tangent(function):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(X, DIRECTION))).tangent


def gradient_penalty(function):
    x = X.clone().requires_grad_()
    y = function(x).sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    return torch.autograd.grad(y + slope.square().sum(), x)


def hessian_vector_product(function):
    return functional.hvp(lambda x: function(x).square().sum(), X, DIRECTION)


WAYS = {
    "jvp": lambda function: torch.func.jvp(function, (X,), (DIRECTION,)),
    "dual": dual_tangent,
    "func.grad": lambda function: torch.func.grad(lambda x: function(x).square().sum())(X),
    "penalty": gradient_penalty,
    "hvp": hessian_vector_product,
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("way", WAYS)
def test_an_ops_derivative_is_that_of_plain_pytorch(op, way):
    assert_close(*map(WAYS[way], OPS[op]))


@pytest.mark.parametrize("op", ["gated", "spmm"])
@pytest.mark.parametrize("way", ["jvp", "hvp"])
def test_the_dense_ops_are_announced(op, way):
    with pytest.warns(FallbackWarning, match="dense"):
        WAYS[way](OPS[op][0])


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_quantized_layers_tangent_is_right(by_column, tokens):
    codes = torch.randint(16, (24, 128), dtype=torch.uint8)
    weight = QuantizedMatrix.from_codes(codes, 4, torch.full((24, 1), 0.01).half(), None)
    layer = PackedLinear(Int4Columns.from_rows(weight) if by_column else weight, None)
    x, direction = torch.randn(2, tokens, 128).half()
    with torch.no_grad(), pytest.warns(FallbackWarning, match="dense"):
        _, tangent = torch.func.jvp(layer, (x,), (direction,))
    assert_close(tangent, F.linear(direction, weight.to_dense()))


def test_strassens_path_has_a_second_derivative_and_refuses_forward_mode():
    def strassen(x):
        return ops.matmul(x, x.T, path="strassen")

    assert_close(hessian_vector_product(strassen), hessian_vector_product(OPS["matmul"][1]))
    with pytest.raises(NotImplementedError, match="jvp"):
        dual_tangent(strassen)


@pytest.mark.parametrize("decoding", [False, True])
def test_a_modules_tangent_is_right(decoding):
    ffn = SparseFFN(16, 24, dtype=torch.float64)
    if decoding:
        ffn.prepare_for_decoding()
    expected = dual_tangent(lambda x: ffn.down_proj(ffn.gate_proj(x).relu() * ffn.up_proj(x)))
    assert_close(dual_tangent(ffn), expected)


@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_a_llamas_hessian_vector_product_includes_the_l1_term(path):
    stock = tiny_model(attn_implementation="eager").double()
    model = copy.deepcopy(stock)
    patch(model)
    controller = SparsityController(model, SparsitySettings(coefficient=0.25, path=path))
    ids = torch.arange(12).view(2, 6)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    def times_parameters(loss, model):
        parameters = [*model.parameters()]
        slopes = torch.autograd.grad(loss, parameters, create_graph=True)
        return torch.autograd.grad(slopes, parameters, [p.detach() for p in parameters])

    output, l1, _ = run_stock(stock, batch)
    expected = times_parameters(output.loss + 0.25 * l1, stock)
    actual = times_parameters(controller.attach(model(**batch).loss), model)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(UserError, match="attach"):
        times_parameters(controller.attach(model(**batch).loss).square(), model)


def test_the_trainers_own_ops_refuse_a_second_derivative():
    with pytest.raises(UserError, match="create_graph"):
        gradient_penalty(lambda x: linear_cross_entropy(x, UP, torch.arange(6)))
    cast_cache.start_caching([UP])
    try:
        with pytest.raises(UserError, match="create_graph"):
            gradient_penalty(lambda x: cast_cache.linear(x, UP))
    finally:
        cast_cache.stop_caching()

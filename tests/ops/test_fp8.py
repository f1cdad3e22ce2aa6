"""The FP8 Linear op: exact on numbers that FP8 holds, and within FP8's rounding on others."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparsetrain.compat import torch_internals
from sparsetrain.ops import cast_cache
from sparsetrain.ops.fp8 import fp8_linear


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    torch.manual_seed(0)
    yield request.param
    cast_cache.stop_caching()


def plain_linear(x, weights, bias):
    return F.linear(x, torch.cat(weights)) + bias


def operands(draw, tokens, sizes, device):
    """Return x, the weights, a bias and dy."""
    shapes = [(2, tokens // 2, 48), *((size, 48) for size in sizes), (sum(sizes),)]
    x, *weights, bias = (draw(shape).to(device).requires_grad_() for shape in shapes)
    return x, weights, bias, draw((2, tokens // 2, sum(sizes))).to(device)


def results(linear, x, weights, bias, dy):
    y = linear(x, weights, bias)
    return [y, *torch.autograd.grad(y, [x, *weights], dy.to(y.dtype))]


@pytest.mark.parametrize("tokens", [2, 32, 42])
@pytest.mark.parametrize("sizes", [[16], [32, 16, 16]])
@pytest.mark.parametrize("magnitude", [0, 2.0**-40, 1, 2.0**30])
def test_numbers_that_fp8_holds_are_multiplied_exactly(where, tokens, sizes, magnitude):
    case = operands(
        lambda shape: torch.randint(-3, 4, shape) * float(magnitude), tokens, sizes, where
    )
    assert_close(results(fp8_linear, *case), results(plain_linear, *case), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_error_is_that_of_e4m3_values_and_e5m2_gradients(where, dtype):
    case = operands(torch.randn, 256, [64, 16], where)
    with torch.autocast(where, dtype):
        actual = results(fp8_linear, *case)
    assert [each.dtype for each in actual] == [dtype, *[torch.float32] * 3]
    pairs = zip(actual, results(plain_linear, *case), strict=True)
    errors = [((a - e).norm() / e.norm()).item() for a, e in pairs]
    # Rounding to 3 or 2 bits changes a value by 2.7% or 5.3% on average. Errors add in squares.
    assert errors == pytest.approx([0.038, 0.059, 0.059, 0.059], rel=0.15)


def test_a_larger_token_does_not_change_how_the_others_are_rounded(where):
    x, weights, _, _ = operands(lambda shape: 1 + torch.rand(shape), 32, [16], where)
    with_outlier = x.detach().clone()
    with_outlier[0, 0] *= 100
    assert_close(fp8_linear(with_outlier, weights)[1], fp8_linear(x, weights)[1], rtol=0, atol=0)


def test_a_loose_bound_rounds_as_the_maximum_does(where):
    case = operands(lambda shape: 1 + torch.rand(shape), 32, [16, 16], where)
    bounded = functools.partial(fp8_linear, bound=torch.tensor(1000.0, device=where))
    assert_close(results(bounded, *case), results(fp8_linear, *case), rtol=0, atol=0)


def test_a_nan_in_a_bounded_input_reaches_its_token(where):
    x, weights, _, _ = operands(torch.rand, 32, [16], where)
    x.data[0, 3, 5] = torch.nan
    y = fp8_linear(x, weights, bound=torch.ones((), device=where))
    assert y.isnan().any(2).nonzero().tolist() == [[0, 3]]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_reaches_every_gradient_so_that_the_loss_scaler_sees_it(where, value):
    x, weights, bias, dy = operands(torch.randn, 32, [16, 16], where)
    dy[0, 0, 0] = value
    _, *gradients = results(fp8_linear, x, weights, bias, dy)
    assert not any(gradient.isfinite().all() for gradient in gradients)


def test_cached_weights_are_cast_once_and_change_no_result(where, monkeypatch):
    case = operands(torch.randn, 32, [32, 16], where)
    expected = results(fp8_linear, *case)
    operands_b = []
    matmul = torch_internals.fp8_matmul

    def record(a, b, *arguments, **options):
        operands_b.append(b)
        return matmul(a, b, *arguments, **options)

    monkeypatch.setattr(torch_internals, "fp8_matmul", record)
    cast_cache.start_caching(case[1])
    for _ in range(2):
        assert_close(results(fp8_linear, *case), expected, rtol=0, atol=0)
    addresses = [b.data_ptr() for b in operands_b]
    assert len(addresses) == 6
    assert addresses[:2] == addresses[3:5]


@pytest.mark.parametrize("sizes", [[32], [32, 16]])
def test_the_operands_have_the_sizes_and_layouts_that_cublas_needs(sizes):
    """On the meta device, PyTorch checks the conditions of a GPU, which a CPU does not have."""
    x, weights, bias, dy = operands(torch.randn, 42, sizes, "meta")
    shapes = [each.shape for each in results(fp8_linear, x, weights, bias, dy)]
    assert shapes == [each.shape for each in (dy, x, *weights)]
    with pytest.raises(RuntimeError, match="16"):
        fp8_linear(x[..., :40], [weights[0][:, :40]])

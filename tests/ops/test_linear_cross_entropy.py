"""The fused head and loss gives the loss and the gradients of the unfused PyTorch ops."""

import pytest
import torch
import torch.nn.functional as F

from sparsetrain.ops import linear_cross_entropy as module
from sparsetrain.ops.linear_cross_entropy import linear_cross_entropy


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        ("cpu", torch.bfloat16, 1e-2),
        pytest.param("cuda", torch.bfloat16, 1e-2, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, 2e-3, marks=pytest.mark.gpu),
    ],
)
def test_chunks_equal_the_unfused_loss(monkeypatch, device, dtype, tolerance):
    monkeypatch.setattr(module, "LOGITS_PER_CHUNK", 1000)
    hidden = torch.randn(3, 17, 16, device=device, requires_grad=True)
    weight = (torch.randn(56, 16, device=device) / 4).requires_grad_()
    labels = torch.randint(56, (3, 17), device=device)
    compiled = device == "cuda"
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        actual = linear_cross_entropy(hidden, weight, labels, compiled=compiled)
        with torch.no_grad():
            assert linear_cross_entropy(hidden, weight, labels, compiled=compiled) == actual
    expected = F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), labels.flatten())

    def with_gradients(loss):
        return [loss, *torch.autograd.grad(loss * 3, [hidden, weight])]

    for ours, stock in zip(with_gradients(actual), with_gradients(expected), strict=True):
        assert (ours - stock).norm() < tolerance * stock.norm()

"""Inputs with a chosen firing pattern, and an independent reference to judge any FFN by."""

import torch
import torch.nn.functional as F

PATTERNS = ["none", "sparse", "half", "all", "one token", "one neuron", "late burst"]


def make_case(
    tokens, hidden, neurons, pattern, dtype, device="cpu", gated=True, bias=False, masked=False
):
    """Keyword arguments for `sparse_ffn`. Gate products are exact in any dtype, so all agree on what fires."""
    x = torch.randint(-1, 2, (tokens, hidden), device=device).float()
    first = torch.randint(-1, 2, (neurons, hidden), device=device).float()
    spread = (hidden * 4 / 9) ** 0.5
    far = 2 ** (int(7 * spread) + 1).bit_length()
    offsets = {
        "none": -far,
        "half": 0,
        "all": far,
        "sparse": -round(2.2 * spread),
        "late burst": -round(2.5 * spread),
    }
    x[:, 0], first[:, 0] = offsets.get(pattern, -far), 1
    if pattern == "one token":
        x[tokens // 2, 0] = far
    elif pattern == "one neuron":
        first[neurons // 2, 0] = -1
    elif (
        pattern == "late burst"
    ):  # the early token tiles fit what is kept for backward, the late ones do not
        x[tokens // 2 :, 0] = far
    scale = 2.0 ** -max(int(spread), 1).bit_length()
    case = {"x": x, "gate": first * scale, "up": torch.randn_like(first) / hidden**0.5 / 4}
    case["down"] = torch.randn(hidden, neurons, device=device) / neurons**0.5
    if bias:
        case["gate_bias"] = torch.randint(-1, 2, (neurons,), device=device) * scale
        case |= {
            "up_bias": torch.randn(neurons, device=device),
            "down_bias": torch.randn(hidden, device=device),
        }
    if not gated:
        case |= {
            "gate": None,
            "up": case["gate"],
            "gate_bias": None,
            "up_bias": case.get("gate_bias"),
        }
    case = {name: t if t is None else t.to(dtype).requires_grad_() for name, t in case.items()}
    return case | {"mask": torch.rand(tokens, device=device) < 0.7 if masked else None}


def textbook(x, gate, up, down, gate_bias=None, up_bias=None, down_bias=None, mask=None):
    active = F.relu(F.linear(x, up, up_bias) if gate is None else F.linear(x, gate, gate_bias))
    hidden = active if gate is None else active * F.linear(x, up, up_bias)
    counted = (
        torch.ones(x.shape[:-1], dtype=torch.bool, device=x.device) if mask is None else mask.bool()
    )
    l1 = hidden[counted].double().abs().sum() / counted.sum().clamp(min=1)
    return F.linear(hidden, down, down_bias), l1, (active[counted] > 0).sum(0)


def results(ffn, case, dy):
    """Outputs, and the gradients of a loss in which the L1 term weighs as much as y."""
    y, l1, firing = ffn(**case)
    leaves = {name: t for name, t in case.items() if t is not None and t.requires_grad}
    pull = torch.full_like(l1, 0.125 * dy.numel() / dy.shape[-1])
    gradients = torch.autograd.grad([y, l1], list(leaves.values()), [dy.to(y.dtype), pull])
    return {"y": y, "l1": l1, "firing": firing} | dict(zip(leaves, gradients, strict=True))


def assert_exact(ffn, case):
    """The worst row of every result is within twice torch's own error at the same precision."""
    dy = (torch.randn(case["x"].shape, device=case["x"].device) / 8).to(case["x"].dtype)
    wide = {
        name: t
        if t is None or name == "mask"
        else t.detach().double().requires_grad_(t.requires_grad)
        for name, t in case.items()
    }
    exact, rounded, got = (
        results(textbook, wide, dy),
        results(textbook, case, dy),
        results(ffn, case, dy),
    )
    assert torch.equal(got.pop("firing").long(), exact["firing"])
    for name, value in got.items():
        assert value.shape == exact[name].shape, name
        assert name == "l1" or value.dtype == rounded[name].dtype, name

        def worst(tensor):
            return torch.atleast_2d(tensor.detach().double()).norm(dim=-1).max().item()

        # The second term covers results so small that torch's rounding happens to be perfect.
        slack = (
            torch.finfo(rounded["y"].dtype).eps
            * worst(exact[name])
            * (1 if value.element_size() == 2 else 8)
        )
        limit = max(2 * worst(rounded[name] - exact[name]), slack)
        if name == "l1":
            limit = max(
                limit, max(torch.finfo(rounded["y"].dtype).eps, 1e-12) * 4 * worst(exact[name])
            )
        assert worst(value - exact[name]) <= limit, name

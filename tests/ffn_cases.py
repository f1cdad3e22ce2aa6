"""FFN inputs with a chosen firing pattern, and an independent reference to judge any FFN by.

A *case* is a dict of keyword arguments for `sparse_ffn`.
"""

import torch
import torch.nn.functional as F

PATTERNS = ["none", "sparse", "half", "all", "one token", "one neuron", "late burst"]


def make_case(
    tokens,
    hidden,
    neurons,
    pattern,
    dtype,
    device="cpu",
    gated=True,
    bias=False,
    masked=False,
    squared=False,
):
    """Return a case whose gate fires in the given one of `PATTERNS`.

    The gate GEMM sums small integers, so it is exact in any dtype, and all implementations agree on
    what fires. Feature 0 of x adds an offset to the token's pre-activations, and sets the pattern.
    """
    x = torch.randint(-1, 2, (tokens, hidden), device=device).float()
    gate = torch.randint(-1, 2, (neurons, hidden), device=device).float()
    std = (hidden * 4 / 9) ** 0.5  # of a pre-activation
    overwhelming = 2 ** (int(7 * std) + 1).bit_length()
    offsets = {
        "none": -overwhelming,
        "half": 0,
        "all": overwhelming,
        "sparse": -round(2.2 * std),
        "late burst": -round(2.5 * std),
    }
    x[:, 0] = offsets.get(pattern, -overwhelming)
    gate[:, 0] = 1
    if pattern == "one token":
        x[tokens // 2, 0] = overwhelming
    elif pattern == "one neuron":
        gate[neurons // 2, 0] = -1
    elif pattern == "late burst":
        # The early token tiles fit in what is saved for backward, and the late ones do not.
        x[tokens // 2 :, 0] = overwhelming

    scale = 2.0 ** -max(int(std), 1).bit_length()
    case = {
        "x": x,
        "gate": gate * scale,
        "up": torch.randn_like(gate) / hidden**0.5 / 4,
        "down": torch.randn(hidden, neurons, device=device) / neurons**0.5,
    }
    if bias:
        case["gate_bias"] = torch.randint(-1, 2, (neurons,), device=device) * scale
        case["up_bias"] = torch.randn(neurons, device=device)
        case["down_bias"] = torch.randn(hidden, device=device)
    if not gated:
        # The ReLU then follows up.
        case |= {
            "gate": None,
            "up": case["gate"],
            "gate_bias": None,
            "up_bias": case.get("gate_bias"),
        }
    for name, tensor in case.items():
        if tensor is not None:
            case[name] = tensor.to(dtype).requires_grad_()
    case["mask"] = torch.rand(tokens, device=device) < 0.7 if masked else None
    if squared:
        case["activation"] = "relu2"
    return case


def round_to_e4m3(tensor):
    """Round to E4M3's four significant bits. Its range does not matter, given a scale."""
    values = tensor.detach().double()
    mantissa, _ = torch.frexp(values)
    power_of_two = (values / mantissa).nan_to_num(0.0)  # A GPU's `pow` need not be exact.
    return ((16 * mantissa).round() / 16 * power_of_two).to(tensor.dtype)


def make_fp8_case(*arguments, **options):
    """Return a case of `make_case` for an FFN with an FP8 gate.

    x and the gate's weight are up to 2% off numbers that E4M3 holds. So the gate GEMM is exact in
    FP8, and one in 16 bits would fire differently.
    """
    case = make_case(*arguments, **options)
    for name in ("x", "up" if case["gate"] is None else "gate"):
        noise = 0.98 + 0.04 * torch.rand_like(case[name], dtype=torch.float32)
        case[name].data.copy_(round_to_e4m3(case[name]) * noise)
    return case | {"fp8": True}


def make_case_beyond_fp16(tokens, device="cpu"):
    """Return an fp16 case of squared ReLU whose h is 64, though g² is 2¹⁸ and so would overflow."""
    case = {
        "x": torch.ones(tokens, 8),
        "gate": torch.full((8, 8), 2.0**6),
        "up": torch.full((8, 8), 2.0**-15),
        "down": torch.eye(8),
    }
    return {name: tensor.to(device, torch.float16) for name, tensor in case.items()} | {
        "activation": "relu2"
    }


def assert_squares_without_overflow(ffn, device="cpu"):
    """Assert that the results of `make_case_beyond_fp16` are exact, with the gradients."""
    case = make_case_beyond_fp16(1, device)
    for name in ("gate", "down"):
        case[name].requires_grad_()
    dy = torch.full_like(case["x"], 2.0**-6)
    exact = outputs_and_gradients(reference_ffn, in_fp64(case), dy)
    for name, value in outputs_and_gradients(ffn, case, dy).items():
        assert torch.equal(value.double(), exact[name].double()), name


def reference_ffn(
    x,
    gate,
    up,
    down,
    gate_bias=None,
    up_bias=None,
    down_bias=None,
    mask=None,
    activation="relu",
    fp8=False,
):
    """Return the y, l1 and firing of `sparse_ffn`, without using any code of the package."""
    weight, bias = (up, up_bias) if gate is None else (gate, gate_bias)
    g = F.linear(x, weight, bias)
    if fp8:  # The gradients pass straight through the rounding.
        g = F.linear(round_to_e4m3(x), round_to_e4m3(weight), bias).detach() + (g - g.detach())
    g = F.relu(g)
    h = {"relu": g, "relu2": g.square()}[activation]
    if gate is not None:
        h = h * F.linear(x, up, up_bias)
    if mask is None:
        mask = torch.ones(x.shape[:-1], device=x.device)
    token_mask = mask.bool()
    l1 = h[token_mask].double().abs().sum() / token_mask.sum().clamp(min=1)
    return F.linear(h, down, down_bias), l1, (g[token_mask] > 0).sum(0)


def outputs_and_gradients(ffn, case, dy):
    """Return, by name, the outputs and the gradients of a loss in which l1 weighs as much as y."""
    y, l1, firing = ffn(**case)
    leaves = {
        name: tensor for name, tensor in case.items() if getattr(tensor, "requires_grad", False)
    }
    d_l1 = torch.full_like(l1, 0.125 * dy.numel() / dy.shape[-1])
    gradients = torch.autograd.grad([y, l1], list(leaves.values()), [dy.to(y.dtype), d_l1])
    return {"y": y, "l1": l1, "firing": firing} | dict(zip(leaves, gradients, strict=True))


def largest_row_norm(tensor):
    return torch.atleast_2d(tensor.detach().double()).norm(dim=-1).max().item()


def in_fp64(case):
    """Return a copy of the case with new fp64 leaves."""
    copy = dict(case)
    for name, tensor in case.items():
        if torch.is_tensor(tensor) and name != "mask":
            copy[name] = tensor.detach().double().requires_grad_(tensor.requires_grad)
    return copy


def assert_close_under_autocast(ffn, case):
    """Assert that an fp32 case is within 1% of the reference in fp16, and return its results."""
    dy = torch.randn_like(case["x"])
    with torch.autocast(dy.device.type, torch.float16):
        actual = outputs_and_gradients(ffn, case, dy)
    for name, expected in outputs_and_gradients(reference_ffn, case, dy).items():
        error = (actual[name].double() - expected.double()).norm()
        assert error <= 1e-2 * expected.double().norm(), name
    return actual


def assert_matches_reference(ffn, case):
    """Assert that every result's worst row is within twice PyTorch's error at that precision."""
    x = case["x"]
    dy = (torch.randn(x.shape, device=x.device) / 8).to(x.dtype)
    exact = outputs_and_gradients(reference_ffn, in_fp64(case), dy)
    stock = outputs_and_gradients(reference_ffn, case, dy)
    actual = outputs_and_gradients(ffn, case, dy)
    eps = torch.finfo(stock["y"].dtype).eps

    assert torch.equal(actual.pop("firing").long(), exact["firing"])
    for name, value in actual.items():
        assert value.shape == exact[name].shape, name
        assert name == "l1" or value.dtype == stock[name].dtype, name
        magnitude = largest_row_norm(exact[name])
        stock_error = largest_row_norm(stock[name] - exact[name])
        # The second term covers results so small that PyTorch's rounding happens to be perfect.
        rounding_steps = 1 if value.element_size() == 2 else 8
        limit = max(2 * stock_error, eps * magnitude * rounding_steps)
        if name == "l1":
            limit = max(limit, max(eps, 1e-12) * 4 * magnitude)
        assert largest_row_norm(value - exact[name]) <= limit, name

"""Each private part of PyTorch that we use still does what we need."""

import copy
import inspect

import pytest
import torch
from torch import nn

from sparsetrain.compat import torch_internals


def test_the_fp32_precision_is_the_public_one():
    matmul = torch.backends.cuda.matmul
    original = matmul.fp32_precision
    try:
        for precision in ("tf32", "ieee"):
            matmul.fp32_precision = precision
            assert torch_internals.fp32_matmul_precision() == precision
    finally:
        matmul.fp32_precision = original


def test_autocast_is_seen():
    assert not torch_internals.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert torch_internals.is_any_autocast_enabled()


def test_functorch_transforms_are_seen():
    seen = [torch_internals.in_functorch_transform()]
    torch.vmap(lambda x: seen.append(torch_internals.in_functorch_transform()) or x)(torch.ones(2))
    assert seen == [False, True]


def test_forward_ad_is_seen():
    with torch.autograd.forward_ad.dual_level():
        assert torch_internals.in_forward_ad()
    assert not torch_internals.in_forward_ad()


def test_saved_tensors_hooks_are_seen():
    assert not torch_internals.has_saved_tensors_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert torch_internals.has_saved_tensors_hooks()


def test_a_callback_runs_when_backward_ends():
    x = torch.ones((), requires_grad=True)
    y = 2 * x
    seen = []
    y.register_hook(lambda _: torch_internals.call_after_backward(lambda: seen.append(x.grad)))
    y.backward()
    assert seen == [2]


def test_a_write_in_place_is_counted():
    x = torch.ones(2)
    before = torch_internals.version_counter(x)
    x.add_(1)
    assert torch_internals.version_counter(x) == before + 1


def test_only_in_place_ops_are_intercepted():
    x = torch.zeros(2)
    seen = []

    def skip(op, target, *args):
        seen.append((op, args))
        return target

    with torch_internals.intercept_in_place_ops(skip):
        x.view(2).fill_(3)
        y = x + 1
    assert seen == [(torch.ops.aten.fill_.Scalar, (3,))]
    assert y.tolist() == [1, 1]


def test_nested_tensors_are_mapped():
    assert torch_internals.map_tensors(torch.numel, {"a": (torch.ones(3), "text")}) == {
        "a": (3, "text")
    }


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_forward_hooks_are_seen(register):
    layer = nn.ReLU()
    assert not torch_internals.has_forward_hooks(layer)
    getattr(layer, register)(lambda *_: None)
    assert torch_internals.has_forward_hooks(layer)


def test_a_shallow_copy_gets_its_own_children():
    model = nn.Sequential(nn.ReLU())
    clone = copy.copy(model)
    torch_internals.set_submodule_table(clone, dict(torch_internals.submodule_table(model)))
    clone[0] = nn.SiLU()
    assert [type(model[0]), type(clone[0])] == [nn.ReLU, nn.SiLU]


def test_the_module_methods_that_we_override_keep_their_arguments():
    assert list(inspect.signature(nn.Module._apply).parameters) == ["self", "fn", "recurse"]
    saving = inspect.signature(nn.Module._save_to_state_dict)
    assert list(saving.parameters) == ["self", "destination", "prefix", "keep_vars"]


def test_dynamo_skips_a_function():
    is_traced = torch_internals.without_dynamo(torch.compiler.is_compiling)
    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(())) == 0


@pytest.mark.parametrize(("option", "value"), [("optimize_ddp", False), ("recompile_limit", 77)])
def test_dynamo_takes_our_options(option, value):
    with torch_internals.dynamo_options(**{option: value}):
        assert getattr(torch._dynamo.config, option) == value


def test_an_unknown_length_compiles_once():
    graphs = []
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (1, 5):
        x = torch.ones(length)
        torch_internals.mark_length_unknown(x)
        doubled(x)
    assert len(graphs) == 1


def test_fsdps_marks_are_those_that_we_look_for():
    from torch.distributed.fsdp import _common_utils, _flat_param

    source = inspect.getsource(_common_utils) + inspect.getsource(_flat_param)
    assert all(mark in source for mark in torch_internals.FSDP_MARKS)
    assert not torch_internals.is_sharded(nn.Parameter(torch.ones(1)))


def test_a_fused_optimizer_divides_the_gradients():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.tensor([8.0])
    optimizer = torch.optim.AdamW([weight], betas=(0.0, 0.0), fused=True)
    torch_internals.set_gradient_divisor(optimizer, torch.tensor(4.0))
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"] == 2


def test_8_bit_gemms():
    a, b = torch.randint(-4, 4, (2, 32, 32))
    assert torch.equal(
        torch_internals.int8_matmul(a.to(torch.int8), b.to(torch.int8)).long(), a @ b
    )
    fp8 = torch.float8_e4m3fn
    scaled = torch_internals.fp8_matmul(
        a.to(fp8), b.to(fp8).T, torch.tensor(2.0), torch.tensor(1.0), torch.float32
    )
    assert torch.equal(scaled.long(), 2 * a @ b.T)


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_internals.current_raw_stream(torch.cuda.current_device()) == stream.cuda_stream


@pytest.mark.gpu
def test_cusparselt_multiplies_a_2_4_weight():
    weight, x = torch.randint(1, 3, (2, 128, 128), device="cuda").half()
    weight[:, ::2] = 0
    compressed, matmul = torch_internals.tuned_2_4_matmul(weight, x)
    assert torch.equal(matmul(compressed), x @ weight.T)

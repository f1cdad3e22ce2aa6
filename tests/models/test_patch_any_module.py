"""Tests of `patch` on modules that are no part of `transformers`."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from sparsetrain import UserError
from sparsetrain.models import patch
from sparsetrain.nn import SparsityController, SparsitySettings
from sparsetrain.nn.revival import revive
from sparsetrain.nn.sparse_ffn import find_sparse_ffns
from sparsetrain.optim import Muon

HIDDEN = 16
NEURONS = 40


def squared_relu(x):
    return F.relu(x).square()


class NanoGptMlp(nn.Module):
    def __init__(self, activation=None):
        super().__init__()
        self.c_fc = nn.Linear(HIDDEN, NEURONS)
        self.gelu = activation or nn.ReLU()
        self.c_proj = nn.Linear(NEURONS, HIDDEN)
        self.dropout = nn.Dropout(0.25)

    def forward(self, x):
        return self.dropout(self.c_proj(self.gelu(self.c_fc(x))))


class CastingLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype))


class NanochatMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc = CastingLinear(HIDDEN, NEURONS, bias=False)
        self.c_proj = CastingLinear(NEURONS, HIDDEN, bias=False)

    def forward(self, x):
        return self.c_proj(squared_relu(self.c_fc(x)))


class TitanMlp(nn.Module):
    def __init__(self, activation=F.relu, neurons=NEURONS):
        super().__init__()
        self.w1 = nn.Linear(HIDDEN, neurons, bias=False)
        self.w2 = nn.Linear(neurons, HIDDEN, bias=False)
        self.w3 = nn.Linear(HIDDEN, neurons, bias=False)
        self._activation = activation

    def forward(self, x):
        return self.w2(self._activation(self.w1(x)) * self.w3(x))

    def init_weights(self):
        for linear in (self.w1, self.w2, self.w3):
            nn.init.constant_(linear.weight, 0.5)


class FusedMlp(nn.Module):
    """The gate is the second half of the fused layer."""

    def __init__(self):
        super().__init__()
        self.both = nn.Linear(HIDDEN, 2 * NEURONS)
        self.out = nn.Linear(NEURONS, HIDDEN)

    def forward(self, x):
        up, gate = self.both(x).chunk(2, -1)
        return self.out(up * gate.relu())


class Conv1DMlp(NanoGptMlp):
    def __init__(self):
        super().__init__()
        self.c_fc = Conv1D(NEURONS, HIDDEN)
        self.c_proj = Conv1D(HIDDEN, NEURONS)


class ResidualMlp(nn.Module):
    """More than an FFN, so the module has to stay."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.a = nn.Linear(HIDDEN, NEURONS)
        self.b = nn.Linear(HIDDEN, NEURONS)
        self.c = nn.Linear(NEURONS, HIDDEN)
        self.act = nn.ReLU()

    def forward(self, x):
        normed = self.norm(x)
        return x + self.c(self.a(normed) * self.act(self.b(normed)))


def sequential():
    return nn.Sequential(nn.Linear(HIDDEN, NEURONS), nn.ReLU(True), nn.Linear(NEURONS, HIDDEN))


def encoder_layer():
    layer = nn.TransformerEncoderLayer(HIDDEN, 2, NEURONS, batch_first=True)
    layer.dropout.p = 0.0
    return layer


MODULES = {
    "nanogpt": NanoGptMlp,
    "nanochat": NanochatMlp,
    "torchtitan": TitanMlp,
    "gated-squared": lambda: TitanMlp(squared_relu),
    "square": lambda: TitanMlp(neurons=HIDDEN),
    "fused": FusedMlp,
    "conv1d": Conv1DMlp,
    "residual": ResidualMlp,
    "sequential": sequential,
    "encoder": encoder_layer,
}


def two_of(make):
    torch.manual_seed(0)
    return nn.Sequential(make(), make())


def seeded_call(model, x):
    torch.manual_seed(1)  # for dropout
    return model(x)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_outputs_gradients_and_names_stay(name, path):
    original = two_of(MODULES[name])
    model = copy.deepcopy(original)
    random_state = torch.get_rng_state()
    report = patch(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (report.swapped, report.skipped) == (["0", "1"], {})
    assert [*model.state_dict()] == [*original.state_dict()]
    model.load_state_dict(original.state_dict())

    model = pickle.loads(pickle.dumps(model))
    SparsityController(model, SparsitySettings(target=4, path=path))
    x = torch.randn(3, 5, HIDDEN)
    results = []
    for each in (model, original):
        y = seeded_call(each, x)
        results.append([y, *torch.autograd.grad(y, [*each.parameters()], x)])
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert [int(ffn.tokens) for ffn in find_sparse_ffns(model)] == [15, 15]
    with torch.no_grad():
        assert_close(model.eval()(x), original.eval()(x))


@pytest.mark.parametrize("smooth", [nn.GELU(), nn.GELU("tanh"), nn.SiLU()], ids=str)
def test_silu_and_gelu_change_gradually(smooth):
    model = two_of(lambda: NanoGptMlp(smooth)).eval()
    with pytest.raises(UserError, match="to_relu=True"):
        patch(model)
    mlp = copy.deepcopy(model[0])
    assert "ReLU too" in str(patch(model, to_relu=True))
    controller = SparsityController(model, SparsitySettings(target=4, relu_steps=2))
    x = torch.randn(5, HIDDEN)
    shares = []
    for _ in range(3):
        shares.append(model[0].silu_share)
        hidden = torch.lerp(mlp.c_fc(x).relu(), smooth(mlp.c_fc(x)), shares[-1])
        assert_close(model[0](x), mlp.c_proj(hidden))
        controller.attach(model(x).sum()).backward()
        controller.step()
    assert shares[0] == 1 > shares[1] > shares[2] == 0


def test_a_model_on_the_meta_device_keeps_its_own_initialization():
    with torch.device("meta"):
        model = two_of(TitanMlp)
    patch(model)
    model.to_empty(device="cpu")
    model[0].init_weights()
    assert_close(model[0](torch.ones(1, HIDDEN)), torch.full((1, HIDDEN), 8 * 8 * NEURONS / 2))


def test_layers_that_cast_their_weights_go_on_doing_so():
    original = two_of(NanochatMlp)
    model = copy.deepcopy(original)
    patch(model)
    x = torch.randn(5, HIDDEN, dtype=torch.bfloat16)
    assert_close(model(x), original(x))


@pytest.mark.parametrize(
    ("make", "layer", "gate_rows"),
    [(FusedMlp, "both", [NEURONS + 3]), (Conv1DMlp, "c_fc", [3])],
    ids=["fused", "conv1d"],
)
def test_revival_moves_only_the_dead_neurons_gate(make, layer, gate_rows):
    model = two_of(make)
    patch(model)
    optimizer = Muon(model, lr=0.01)
    model(torch.randn(9, HIDDEN)).square().sum().backward()
    optimizer.step()
    weight = getattr(model[0], layer).weight
    before = weight.detach().clone()
    revive(model[0], torch.arange(NEURONS) == 3, 0.5, 0, optimizer)

    def by_output(matrix):
        return matrix.T if make is Conv1DMlp else matrix

    assert by_output(weight != before).any(1).nonzero()[:, 0].tolist() == gate_rows
    (blocks,) = (state for state in optimizer.state[weight].values() if isinstance(state, dict))
    (block,) = blocks.values()
    (momentum,) = block.values()
    assert not by_output(momentum)[gate_rows].any()
    assert momentum.any()


class Scaled(NanoGptMlp):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(NEURONS))

    def forward(self, x):
        return self.c_proj(self.gelu(self.c_fc(x)) * self.scale)


class InnerDropout(NanoGptMlp):
    def forward(self, x):
        return self.c_proj(self.dropout(self.gelu(self.c_fc(x))))


class Broken(NanoGptMlp):
    def forward(self, x):
        raise RuntimeError("needs a GPU")


def pruned():
    mlp = NanoGptMlp()
    prune.l1_unstructured(mlp.c_fc, "weight", 0.5)
    return mlp


def with_a_wrapped_layer():
    mlp = NanoGptMlp()
    mlp.c_fc.forward = lambda x: F.linear(x, 2 * mlp.c_fc.weight)
    return mlp


def with_a_shared_layer():
    mlp = sequential()
    return nn.Sequential(mlp, mlp[0])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: NanoGptMlp(nn.ReLU6()), "ReLU6"),
        (lambda: NanoGptMlp(nn.LeakyReLU(1e-3)), "LeakyReLU"),
        (lambda: TitanMlp(lambda x: x.relu().clamp(max=7)), "does not compute"),
        (Scaled, "does not compute"),
        (InnerDropout, "dropout"),
        (Broken, "needs a GPU"),
        (pruned, "hook computes its weight"),
        (with_a_wrapped_layer, "replaced on the instance"),
        (with_a_shared_layer, "holds one of its layers"),
        (lambda: nn.ModuleDict(sequential().named_children()), "names="),
        (lambda: nn.Linear(2, 2), "names="),
    ],
)
def test_what_only_looks_like_an_ffn_is_left_alone(make, reason):
    model = two_of(make)
    with pytest.raises(UserError, match=reason):
        patch(model, to_relu=True)
    assert not find_sparse_ffns(model)


class WholeBlock(nn.Module):
    """Its FFN is not found, because it has more Linear layers than those."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(HIDDEN, HIDDEN)
        self.project = nn.Linear(HIDDEN, HIDDEN)
        self.widen = nn.Linear(HIDDEN, NEURONS)
        self.act = nn.ReLU()
        self.tail = nn.ModuleDict({"narrow": nn.Linear(NEURONS, HIDDEN)})

    def forward(self, x):
        x = x + self.project(self.mix(x).cumsum(0))
        return x + self.tail.narrow(self.act(self.widen(x)))


def test_the_user_can_name_the_layers():
    model = two_of(WholeBlock)
    x = torch.randn(5, HIDDEN)
    expected = model(x)
    names = {"up": "widen", "activation": "act", "down": "tail.narrow"}
    for wrong, reason in [
        (None, "names="),
        ({"up": "widen"}, "'activation'"),
        (names | {"up": "mix"}, "shapes"),
        (names | {"up": "absent"}, "absent"),
    ]:
        with pytest.raises(UserError, match=reason):
            patch(model, names=wrong)
    assert patch(model, names=names).swapped == ["0", "1"]
    assert_close(model(x), expected)
    assert find_sparse_ffns(model)[0].tokens == 5
    assert not patch(model, names=names).swapped


class ScaledInEvaluation(NanoGptMlp):
    def forward(self, x):
        return self.c_proj(self.gelu(self.c_fc(x))) * (1 if self.training else 0.9)


class StochasticDepth(NanoGptMlp):
    def forward(self, x):
        return self.c_proj(self.gelu(self.c_fc(x))) * (not self.training or torch.rand(()) > 0.3)


@pytest.mark.parametrize("make", [ScaledInEvaluation, StochasticDepth])
@pytest.mark.parametrize("training", [True, False])
def test_what_a_module_does_only_at_times_is_kept(make, training):
    original = two_of(make).train(training)
    model = copy.deepcopy(original)
    assert len(patch(model).swapped) == 2
    x = torch.randn(5, HIDDEN)
    results = []
    for each in (model, original):
        torch.manual_seed(0)
        results.append([each(x) for _ in range(8)])
    assert_close(*results)


def test_the_input_keeps_its_keyword():
    class Named(NanoGptMlp):
        def forward(self, hidden_states):
            return self.c_proj(self.gelu(self.c_fc(hidden_states)))

    model = two_of(Named)
    x = torch.randn(5, HIDDEN)
    expected = model[0](x)
    patch(model)
    assert_close(model[0](hidden_states=x), expected)
    with pytest.raises(TypeError, match="hidden_states"):
        model[0](x, scale=2)


@pytest.mark.parametrize("child", ["c_fc", "gelu"])
def test_hooks_that_will_not_run_get_a_warning(child):
    model = two_of(NanoGptMlp)
    model[1].get_submodule(child).register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hooks inside 1"):
        patch(model)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_lora_on_torchs_encoder(order, path):
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["linear1", "linear2"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock = with_lora(two_of(encoder_layer)).double()
    model = two_of(encoder_layer).double()
    if order == "before":
        patch(model)
    model = with_lora(model)
    if order == "after":
        patch(model)
    model = copy.deepcopy(model)
    model.load_state_dict(stock.state_dict())
    SparsityController(model, SparsitySettings(target=4, path=path))
    x = torch.randn(3, 5, HIDDEN, dtype=torch.float64)
    expected = seeded_call(stock, x)
    assert_close(seeded_call(model, x), expected)
    assert_close(seeded_call(model.merge_and_unload(), x), expected)


@pytest.mark.parametrize("name", ["fused", "conv1d", "nanochat", "residual"])
@pytest.mark.parametrize("path", ["dense", "sparse"])
def test_the_penalty_suits_every_layout(name, path):
    model = two_of(MODULES[name])[:1].double().eval()
    stock = copy.deepcopy(model)
    patch(model)
    settings = SparsitySettings(coefficient=0.3, path=path)
    controller = SparsityController(model, settings)
    x = torch.randn(7, HIDDEN, dtype=torch.float64)
    controller.attach(model(x).sin().sum()).backward()

    down = [layer for layer in stock[0].children() if isinstance(layer, nn.Linear | Conv1D)][-1]
    hidden = []
    down.register_forward_pre_hook(lambda _, inputs: hidden.extend(inputs))
    loss = stock(x).sin().sum()
    (loss + 0.3 * hidden[0].abs().sum(1).mean()).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, stock)))

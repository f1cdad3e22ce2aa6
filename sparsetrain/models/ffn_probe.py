"""Find out whether a module computes an FFN, by running its `forward` on a small input.

The module's real weights play no part, so they may be huge, sharded, all zero or on the meta
device. A shallow copy runs on the CPU with a stand-in for each child. The stand-in of a Linear
layer returns noise, and every stand-in records its calls. The module is an FFN if what reached one
layer is an activation of the noise from another, or that times the noise from a third.
"""

import copy
import inspect
import itertools
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.compat import torch_internals
from sparsetrain.ops.ffn.dense import SMOOTH_ACTIVATIONS

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    **SMOOTH_ACTIVATIONS,
}
# Every tensor of a trial has at least this many elements, so that a chance match is out of reach.
_MIN_ELEMENTS = 1024
# This is above fp32's rounding, and well below the gap between GELU and its tanh approximation.
_TOLERANCE = 1e-5

_NOT_AN_FFN = "it does not compute down(activation(up(x))) or down(activation(gate(x)) * up(x))"
_INNER_DROPOUT = "it applies dropout to its hidden values. Set that dropout to 0"


class FfnRoles(NamedTuple):
    """The names of an FFN's layers in their module.

    `gate` is None if the FFN is not gated. If one layer holds gate and up, both name it, and
    `gate_half` says which half of its outputs is the gate.
    """

    gate: str | None
    up: str
    down: str
    gate_half: int | None = None


class FfnForm(NamedTuple):
    """What a module was found to compute.

    Attributes:
        roles: Its layers.
        activation: `relu`, `relu2`, or a key of `SMOOTH_ACTIVATIONS`.
        is_alone: Whether the module is the FFN and nothing else, but for `dropout`.
        dropout: The name of an `nn.Dropout` that follows the FFN.
        activation_attribute: The child or attribute that holds the activation, if an FFN in its
            place, between bypassed layers, would give the module the same output.
    """

    roles: FfnRoles
    activation: str
    is_alone: bool = False
    dropout: str | None = None
    activation_attribute: str | None = None


def layer_features(layer: Any) -> tuple[int, int] | None:
    """Return the inputs and outputs of a Linear layer, of a wrapper of one, or of a `Conv1D`."""
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
        return layer.in_features, layer.out_features
    return None


def possible_roles(module: nn.Module) -> Iterator[FfnRoles]:
    """Yield each way in which the shapes of a module's two or three Linear children fit an FFN."""
    children = module.named_children()
    features = {name: shape for name, child in children if (shape := layer_features(child))}
    if len(features) not in (2, 3):
        return
    for *inputs, down in itertools.permutations(features):
        neurons, hidden = features[down]
        if all(features[name] == (hidden, neurons) for name in inputs):
            yield FfnRoles(inputs[0] if len(inputs) == 2 else None, inputs[-1], down)
        elif len(inputs) == 1 and features[inputs[0]] == (hidden, 2 * neurons):
            yield FfnRoles(inputs[0], inputs[0], down, gate_half=0)
            yield FfnRoles(inputs[0], inputs[0], down, gate_half=1)


def probe_ffn(module: nn.Module) -> FfnForm | str:
    """Return the FFN that a module computes in both modes, or else the reason why it is none."""
    if type(module).forward is nn.Module.forward:
        return "it has no forward of its own. Give its layers as names={'up': ..., ...}"
    failure = None
    reason = None
    for roles in possible_roles(module):
        try:
            trial = _first_trial_that_runs(module, roles)
            evaluation = trial.repeat(training=False)
        except Exception as error:  # The module's code can raise anything.
            if failure is None or isinstance(failure, _WrongInput):
                failure = error
            continue
        activation = trial.activation()
        if activation != evaluation.activation():
            return _NOT_AN_FFN if activation else _INNER_DROPOUT
        if activation:
            form = _describe(trial, activation)
            is_alone = form.is_alone and _describe(evaluation, activation).is_alone
            return form._replace(is_alone=is_alone)
        reason = reason or _unknown_activation(trial)
    if reason is None and failure is not None and not isinstance(failure, _WrongInput):
        return f"it does not run on a small input ({type(failure).__name__}: {failure})"
    return reason or _NOT_AN_FFN


@torch.no_grad()
def identify_activation(function: Callable[[Tensor], Any]) -> str | None:
    """Return the name of the activation that a function or module computes, if we know it."""
    x = _noise("x", (_MIN_ELEMENTS,))
    if isinstance(function, nn.Module):
        if _has_state(function):
            return None
        function = function.forward
    return _match_activation(x, function(x.clone()))


@torch.no_grad()
def is_plain_gemm(layer: Any) -> bool:
    """Return whether a subclass of `nn.Linear` computes just what `nn.Linear` does."""
    own_tensors = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if not own_tensors <= {"weight", "bias"} or any(True for _ in layer.children()):
        return False
    x = _noise("x", (2, 4, 16))
    weight = _noise("weight", (16, 16))
    bias = None if layer.bias is None else _noise("bias", (16,))
    small = copy.copy(layer)
    vars(small).update(weight=weight, bias=bias, in_features=16, out_features=16, training=True)
    try:
        with torch.autocast("cpu", enabled=False):
            y = type(layer).forward(small, x)
            expected = F.linear(x, weight, bias)
        return bool((y - expected).norm() <= _TOLERANCE * expected.norm())
    except Exception:
        return False


def _noise(name: str, shape: tuple[int, ...]) -> Tensor:
    """Return values that depend on `name`, of sizes from 0.1 to 1000, so that clamps show."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    uniform = torch.rand(2, *shape, generator=generator, dtype=torch.float32, device="cpu")
    return torch.where(uniform[0] < 0.5, -1, 1) * 10 ** (4 * uniform[1] - 1)


def _match_activation(x: Tensor, y: object) -> str | None:
    """Return the name of the activation that turns `x` into `y`."""
    if not isinstance(y, Tensor) or y.numel() != x.numel():
        return None
    y = y.reshape(x.shape).to(x.dtype)
    for name, function in _ACTIVATIONS.items():
        if torch.allclose(y, function(x), rtol=_TOLERANCE, atol=_TOLERANCE):
            return name
    return None


def _equal(first: object, second: object) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)


def _has_state(module: nn.Module) -> bool:
    return any(True for _ in itertools.chain(module.parameters(), module.buffers()))


def _first_tensor(values: Any) -> Any:
    """Return a copy of the first tensor in `values`, which later in-place ops cannot change."""
    values = values if isinstance(values, tuple | list) else [values]
    return next((value.clone() for value in values if isinstance(value, Tensor)), None)


class _WrongInput(Exception):
    """A Linear layer got an input of another width, because its role was guessed wrongly."""


class _RecordedCall(NamedTuple):
    name: str
    input: Tensor
    output: Tensor


class _StandIn(nn.Module):
    """Calls a function in the place of a child, whose attributes it shows."""

    def __init__(self, child: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(child=child, forward=function)
        if layer_features(child):
            # Some modules cast their hidden values to the dtype of this weight.
            self.weight = torch.empty(0, dtype=torch.float32, device="cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.child, name)


class _ProbeTrial:
    """One call of a module's `forward`, with stand-ins for its children.

    Args:
        module: The module, which is not changed.
        roles: The guess that this trial tests.
        repeats_input: Whether further required arguments get the input too, and not None.
        returns_pairs: Whether a child that takes several arguments returns (output, None), as
            attention often does.
        training: The mode to run in.
        overrides: Functions that replace the usual stand-ins, by name.
    """

    def __init__(
        self,
        module: nn.Module,
        roles: FfnRoles,
        repeats_input: bool,
        returns_pairs: bool,
        training: bool = True,
        overrides: dict[str, Callable[..., Any]] | None = None,
    ) -> None:
        self.module = module
        self.roles = roles
        self.calls: list[_RecordedCall] = []
        self.repeat = partial(_ProbeTrial, module, roles, repeats_input, returns_pairs)
        self._returns_pairs = returns_pairs
        self._training = training
        self._overrides = overrides or {}

        features = layer_features(module.get_submodule(roles.down))
        assert features is not None
        self.x = _noise("x", (2, 1 + ceil_div(_MIN_ELEMENTS, 2 * min(features)), features[1]))
        _, _, *others = inspect.signature(type(module).forward).parameters.values()
        self.takes_one_argument = not others
        required = [p for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        arguments = [self.x.clone() if repeats_input else None for _ in required]

        # The seed makes functional dropout repeat itself. The caller's random state is kept.
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.no_grad(),
        ):
            state = torch.default_generator.manual_seed(0).get_state()
            self.output = type(module).forward(self._copy_module(), self.x.clone(), *arguments)
            # Stochastic depth, for one, leaves most calls as they are.
            self.is_random = not torch.equal(torch.get_rng_state(), state)

    def _copy_module(self) -> nn.Module:
        module = self.module
        duplicate = copy.copy(module)
        duplicate.training = self._training
        children: dict[str, nn.Module | None] = {}
        for name, child in torch_internals.submodule_table(module).items():
            if child is None:
                children[name] = None
            else:
                function = partial(self._record, name, self._stand_in(name, child))
                children[name] = _StandIn(child, function)
        torch_internals.set_submodule_table(duplicate, children)

        for name, value in vars(module).items():
            if callable(value) and not name.startswith("_") and name != "forward":
                vars(duplicate)[name] = partial(self._record, name, value)
        # A learned scale that is still 1 must not go unnoticed.
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name, tensor in tensors:
            vars(duplicate)[name] = _noise(name, tensor.shape)
        return duplicate

    def _stand_in(self, name: str, child: nn.Module) -> Callable[..., Any]:
        features = layer_features(child)

        def linear(x: Tensor) -> Tensor:
            assert features is not None
            if x.shape[-1] != features[0]:
                raise _WrongInput
            return _noise(name, (*x.shape[:-1], features[1]))

        def dropout(x: Tensor) -> Tensor:
            return 2 * x if self._training and child.p else x.clone()

        def unknown(*args: Any, **kwargs: Any) -> Any:
            output = _noise(name, _first_tensor([*args, *kwargs.values()]).shape)
            return (output, None) if self._returns_pairs and len(args) + len(kwargs) > 1 else output

        if features:
            return linear
        if type(child) is nn.Dropout:
            return dropout
        if _has_state(child) or any(True for _ in child.children()):
            return unknown
        leaf = copy.copy(child)
        leaf.training = self._training
        return partial(type(child).forward, leaf)

    def _record(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = _first_tensor([*args, *kwargs.values()])
        output = self._overrides.get(name, function)(*args, **kwargs)
        self.calls.append(_RecordedCall(name, x, _first_tensor(output)))
        return output

    def only_call(self, name: str) -> _RecordedCall | None:
        """Return the call of a child, if there was exactly one."""
        calls = [call for call in self.calls if call.name == name]
        return calls[0] if len(calls) == 1 else None

    def pre_activation_and_factor(self) -> tuple[Tensor, Tensor | float] | None:
        """Return gate(x) and up(x), or up(x) and 1. It is None if the two had different inputs."""
        gate = self.only_call(self.roles.gate or self.roles.up)
        up = self.only_call(self.roles.up)
        if gate is None or up is None or not _equal(gate.input, up.input):
            return None
        if (half := self.roles.gate_half) is not None:
            halves = gate.output.chunk(2, -1)
            return halves[half], halves[1 - half]
        return gate.output, up.output if self.roles.gate else 1.0

    def activation(self) -> str | None:
        """Return the activation with which the layers, in their guessed roles, formed an FFN."""
        operands = self.pre_activation_and_factor()
        down = self.only_call(self.roles.down)
        if operands is None or down is None or down.input.numel() != operands[0].numel():
            return None
        pre_activation, factor = operands
        return _match_activation(pre_activation, down.input.reshape(pre_activation.shape) / factor)

    def calls_on_pre_activation(self) -> list[_RecordedCall]:
        """Return the calls whose input was the pre-activation."""
        operands = self.pre_activation_and_factor()
        return [call for call in self.calls if operands and _equal(call.input, operands[0])]


def _first_trial_that_runs(module: nn.Module, roles: FfnRoles) -> _ProbeTrial:
    """Try each calling convention. If the module raises under all, raise the first error."""
    errors = []
    for repeats_input, returns_pairs in itertools.product((False, True), repeat=2):
        try:
            return _ProbeTrial(module, roles, repeats_input, returns_pairs)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _describe(trial: _ProbeTrial, activation: str) -> FfnForm:
    """Return the form of a module in which `trial` has found an FFN."""
    module = trial.module
    roles = trial.roles
    up = trial.only_call(roles.up)
    down = trial.only_call(roles.down)
    assert up is not None and down is not None

    result = down.output
    dropout = None
    last = trial.calls[-1]
    if type(getattr(module, last.name)) is nn.Dropout and _equal(last.input, result):
        dropout = last.name
        result = last.output
    state = (*module.named_parameters(), *module.named_buffers())
    is_alone = (
        trial.takes_one_argument
        and not trial.is_random
        and _equal(up.input, trial.x)
        and _equal(trial.output, result)
        and all(name.partition(".")[0] in roles for name, _ in state)
    )
    return FfnForm(roles, activation, is_alone, dropout, _activation_attribute(trial, down.output))


def _activation_attribute(trial: _ProbeTrial, ffn_output: Tensor) -> str | None:
    """Return the attribute whose place the whole FFN can take, once its layers are bypassed."""
    roles = trial.roles
    if roles.gate_half is not None:
        return None
    for call in trial.calls_on_pre_activation():
        overrides: dict[str, Callable[..., Any]] = {
            roles.up: lambda x: x.new_ones(()),
            roles.gate or roles.up: lambda x: x,
            call.name: lambda x: ffn_output.clone(),
            roles.down: lambda x: x,
        }
        try:
            bypassed = trial.repeat(overrides=overrides)
        except Exception:  # For example, the module reshapes its hidden values.
            continue
        # The layers and children that follow must get the inputs that they got before.
        pairs = zip(trial.calls, bypassed.calls, strict=False)
        later = list(itertools.dropwhile(lambda pair: pair[0].name != roles.down, pairs))[1:]
        if (
            bypassed.only_call(call.name)
            and all(_equal(old.input, new.input) for old, new in later)
            and _equal(_first_tensor(bypassed.output), _first_tensor(trial.output))
        ):
            return call.name
    return None


def _unknown_activation(trial: _ProbeTrial) -> str | None:
    """Return a reason that names the activation of a failed trial, if that is why it failed."""
    for call in trial.calls_on_pre_activation():
        if call.name not in trial.roles and not _match_activation(call.input, call.output):
            return unknown_activation(getattr(trial.module, call.name))
    return None


def unknown_activation(activation: object) -> str:
    """Return the reason to skip an FFN with this activation module or function."""
    name = getattr(activation, "__name__", type(activation).__name__)
    return f"its activation is {name}, and only ReLU, squared ReLU, SiLU and GELU can become sparse"

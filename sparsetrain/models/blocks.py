"""The subclasses of `SparseFFN` that `patch` puts in place of a model's FFNs.

Pickles of patched models refer to these classes and their instance attributes by name, so they
must keep their names and stay in this module. Attributes that older pickles lack have defaults in
their class.
"""

import contextlib
import inspect
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.common.errors import UserError
from sparsetrain.compat import torch_internals
from sparsetrain.models.ffn_probe import layer_features
from sparsetrain.models.padding import Padding
from sparsetrain.nn.adapters import is_adapter
from sparsetrain.nn.sparse_ffn import Projections, SparseFFN
from sparsetrain.nn.weight_layout import WeightLayout

_LLAMA_NAMES = ("gate_proj", "up_proj", "down_proj")


class PatchedFFN(SparseFFN):
    """Replaces an MLP module, and leaves padding tokens out of the L1 term and the statistics.

    It starts on the dense path, because only a controller knows when skipping zeros is faster.

    Args:
        projections: The MLP's own layers, which the FFN takes over.
        padding: The source of the padding mask.
        activation: `"relu"` or `"relu2"`.
        layout: How the layers store their weights, if not as three `nn.Linear`s do.
    """

    # The children that are the gate, up and down projections, and a dropout on the output.
    _names: tuple[str | None, ...] = _LLAMA_NAMES
    _dropout_name: str | None = None
    # The keyword by which callers may pass the input, as they did to the replaced module.
    _input_name = "x"

    def __init__(
        self,
        projections: Projections,
        padding: Padding,
        activation: str = "relu",
        layout: WeightLayout | None = None,
    ) -> None:
        features = layer_features(projections[2])
        assert features is not None
        neurons, hidden = features
        # The meta device avoids allocating projections that are replaced at once.
        super().__init__(hidden, neurons, activation=activation, path="dense", device="meta")
        self.gate_proj, self.up_proj, self.down_proj = projections
        self._padding = padding
        if layout not in (None, self._layout):
            self._layout = layout
        self._allocate_state()

    @classmethod
    def reserved_names(cls) -> set[str]:
        """Return the names that the layers of a replaced module cannot keep."""
        return {*dir(SparseFFN(1, 1, device="meta")), *dir(cls)} - set(_LLAMA_NAMES)

    def adopt(self, module: nn.Module, names: tuple[str | None, ...], dropout: str | None) -> None:
        """Take on the names, their order, the public attributes and the hooks of `module`.

        Args:
            module: The module. Its methods, such as torchtitan's `init_weights`, go on working,
                since they see the same layers.
            names: Its names for the gate, up and down projections.
            dropout: Its name for a dropout on the output.
        """
        del self.gate_proj, self.up_proj, self.down_proj
        self._names = names
        self._dropout_name = dropout
        _, self._input_name = inspect.signature(type(module).forward).parameters
        torch_internals.share_forward_hooks(module, self)
        for name, child in module.named_children():
            if name in (*names, dropout):
                self.add_module(name, child)
        if names[0] is None and "gate_proj" not in names:
            self.gate_proj = None

        methods = [name for name, _ in inspect.getmembers(type(module), inspect.isfunction)]
        for name in (*vars(module), *methods):
            if not name.startswith("_") and not hasattr(self, name):
                vars(self)[name] = getattr(module, name)

    def forward(self, x: Any = None, mask: Tensor | None = None, **named: Tensor) -> Tensor:
        if x is None:
            x = named.pop(self._input_name, None)
        if x is None or named:
            raise TypeError(f"An FFN takes only {self._input_name} and, optionally, a mask.")
        if mask is None:
            mask = self._padding.mask_for(x)
        with self._cast_weights_to(x):
            y = super().forward(x, mask)
        return y if self._dropout_name is None else getattr(self, self._dropout_name)(y)

    def _cast_weights_to(self, x: Tensor) -> contextlib.AbstractContextManager[Any]:
        """Return autocast for layers that, as nanochat's do, cast their weights to x's dtype."""
        if (
            self._layout.classes
            and x.dtype in (torch.float16, torch.bfloat16)
            and x.dtype != self._relu_proj.weight.dtype
            and not torch.is_autocast_enabled(x.device.type)
        ):
            return torch.autocast(x.device.type, x.dtype)
        return contextlib.nullcontext()

    def _projections(self) -> Projections:
        gate, up, down = (None if name is None else getattr(self, name) for name in self._names)
        return gate, up, down  # type: ignore[return-value]


class BypassedLinear(nn.Linear):
    """A Linear layer that returns its input, because an `InlineFFN` applies its weights.

    It overrides `__call__` and not `forward`, so that no hook runs and ZeRO-3 gathers the weights
    only once.
    """

    def __call__(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return x


class BypassedFactor(nn.Linear):
    """The up projection beside a bypassed gate. It returns 1, so that the product does nothing."""

    def __call__(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return x.new_ones(())


def _bypass(layer: Any, bypassed_class: Any) -> None:
    """Make a layer, or an adapter around one, do what `bypassed_class` does when it is called."""
    if is_adapter(layer):
        for inner in layer.modules():
            if isinstance(inner, BypassedLinear | BypassedFactor):
                inner.__class__ = nn.Linear  # type: ignore[assignment]
        layer.forward = partial(_bypassed_adapter, layer, bypassed_class)
    elif type(layer) in (nn.Linear, bypassed_class):
        layer.__class__ = bypassed_class
    else:
        raise UserError(
            f"A {type(layer).__name__} has replaced a Linear layer of a patched FFN, which cannot "
            "apply it. Replace the layer in a model that is not patched."
        )


def _bypassed_adapter(
    layer: nn.Module, bypassed_class: Any, x: Tensor, from_ffn: bool = False, **kwargs: Any
) -> Tensor:
    """The `forward` of a bypassed adapter, which computes only when its `InlineFFN` calls it."""
    if from_ffn:
        return type(layer).forward(layer, x, **kwargs)
    return bypassed_class.__call__(layer, x)


def _find_layers_and_forward(
    ffn: "InlineFFN", module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """The `forward` of a module around `ffn` that cannot take a hook."""
    ffn._find_layers(module, args)
    return type(module).forward(module, *args, **kwargs)


class InlineFFN(PatchedFFN):
    """Replaces the activation in down(activation(gate(x)) * up(x)), and does the work of all four.

    This serves where no module is just the FFN, as in OPT. The layers are bypassed, and remain
    children of their own module only, so that their parameters keep their names.
    """

    # The projections, in a tuple so that they are not registered as children. It is None while
    # the base class's constructor runs.
    _outside: Projections | None = None

    def __init__(self, projections: Projections, padding: Padding, activation: str) -> None:
        super().__init__(projections, padding, activation)
        del self.gate_proj, self.up_proj, self.down_proj
        self._take_over(projections)

    def _take_over(self, projections: Projections) -> None:
        gate, up, down = projections
        if gate is not None:
            _bypass(gate, BypassedLinear)
        _bypass(up, BypassedLinear if gate is None else BypassedFactor)
        _bypass(down, BypassedLinear)
        self._outside = projections

    def follow_layers(self, module: nn.Module, names: tuple[str | None, ...]) -> None:
        """Notice when `peft` wraps or unwraps the layers that have these names in `module`."""
        self._names = names
        if isinstance(module, nn.TransformerEncoderLayer):
            # A hook would turn off this class's fused inference, and it then fails on nested
            # tensors.
            module.forward = partial(_find_layers_and_forward, self, module)  # type: ignore[method-assign]
        else:
            module.register_forward_pre_hook(self._find_layers)

    def _find_layers(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        found: Any = [None if name is None else attrgetter(name)(module) for name in self._names]
        if any(new is not old for new, old in zip(found, self._projections(), strict=True)):
            self._take_over(tuple(found))

    def _call_layer(self, layer: nn.Module, x: Tensor) -> Tensor:
        return layer(x, from_ffn=True) if is_adapter(layer) else layer.forward(x)

    def take_place_of_activation(self, module: nn.Module, attribute: str) -> None:
        """Become the attribute of `module`, such as `inner.act`, that held its activation."""
        path, _, name = attribute.rpartition(".")
        owner = module.get_submodule(path)
        setattr(owner, name, self)
        if isinstance(owner, nn.TransformerDecoderLayer):
            # A copy of this class gets ReLU unless the activation is a plain attribute.
            vars(owner)[name] = self

    def _projections(self) -> Projections:
        return self._outside or super()._projections()

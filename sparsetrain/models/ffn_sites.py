"""Find the FFNs of any model, and decide whether and how a `SparseFFN` can take each one's place.

A module that is an FFN and nothing else is replaced by a `PatchedFFN`. Any other module stays, and
an `InlineFFN` takes the place of its activation.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from transformers.pytorch_utils import Conv1D

from sparsetrain.common.errors import UserError
from sparsetrain.compat import torch_internals, transformers_internals
from sparsetrain.models.blocks import InlineFFN, PatchedFFN
from sparsetrain.models.ffn_probe import (
    FfnForm,
    FfnRoles,
    identify_activation,
    is_plain_gemm,
    layer_features,
    possible_roles,
    probe_ffn,
    unknown_activation,
)
from sparsetrain.models.padding import Padding
from sparsetrain.nn import FmmLinear
from sparsetrain.nn.adapters import base_layer
from sparsetrain.nn.sparse_ffn import Projections, SparseFFN
from sparsetrain.nn.weight_layout import WeightLayout

ALREADY_PATCHED = "it is a SparseFFN already"
# A module of such a name is reported as skipped if no FFN is found in it.
_USUAL_FFN_NAMES = ("mlp", "ffn", "feed_forward", "block_sparse_moe")
_PLAIN_CLASSES = (nn.Linear, FmmLinear)


@dataclass
class FfnSite:
    """A module that is or holds an FFN, or that looks as if it did.

    Attributes:
        model: The module that was searched.
        name: The name of `module` in `model`.
        module: The module.
        form: What it computes, if that is an FFN.
        reason: Why it cannot be swapped, or None if it can.
        inline: Whether `module` stays, and the FFN takes the place of its activation.
    """

    model: nn.Module
    name: str
    module: Any
    form: FfnForm | None = None
    reason: str | None = None
    inline: bool = False

    @property
    def activation(self) -> str | None:
        """The name of the activation that the FFN computes, if it is known."""
        return self.form.activation if self.form else None

    @property
    def linears(self) -> Projections:
        """The gate, up and down projections. A fused layer is both of the first two."""
        assert self.form is not None
        gate, up, down = (name and _attribute(self.module, name) for name in self.form.roles[:3])
        return gate, up, down  # type: ignore[return-value]

    @property
    def base_layers(self) -> list[Any]:
        """The projections that exist, without any adapters that `peft` has put around them."""
        return [base_layer(layer) for layer in self.linears if layer is not None]

    @property
    def uncalled_modules(self) -> list[nn.Module]:
        """The modules that the model calls now, and whose work a sparse FFN would take over."""
        assert self.form is not None
        name = self.form.activation_attribute
        activation = name and _attribute(self.module, name)
        return [each for each in (*self.base_layers, activation) if isinstance(each, nn.Module)]

    def ancestors(self) -> list[tuple[str, nn.Module]]:
        """Return the modules from `model` down to `module`, each with its name in its parent."""
        parts = self.name.split(".") if self.name else []
        modules = [("", self.model)]
        for part in parts:
            modules.append((part, modules[-1][1].get_submodule(part)))
        return modules

    def replace(self, padding: Padding) -> PatchedFFN:
        """Put a sparse FFN with the same projections in this FFN's place, and return it."""
        form = self.form
        assert form is not None
        layers = self.base_layers
        for layer in layers:
            if type(layer) in _PLAIN_CLASSES:
                layer.__class__ = nn.Linear  # The sparse FFN does its own GEMMs.
        activation = "relu2" if form.activation == "relu2" else "relu"

        ffn: PatchedFFN
        if self.inline:
            assert form.activation_attribute is not None
            ffn = InlineFFN(self.linears, padding, activation)
            ffn.take_place_of_activation(self.module, form.activation_attribute)
            ffn.follow_layers(self.module, form.roles[:3])
        else:
            layout = WeightLayout(
                transposed=isinstance(layers[0], Conv1D),
                gate_half=form.roles.gate_half,
                classes=tuple({type(layer) for layer in layers} - {nn.Linear}),
            )
            ffn = PatchedFFN(self.linears, padding, activation, layout)
            ffn.adopt(self.module, form.roles[:3], form.dropout)
            # A module that several layers share has several places.
            for parent in list(self.model.modules()):
                for name, child in list(torch_internals.submodule_table(parent).items()):
                    if child is self.module:
                        parent.add_module(name, ffn)
        ffn.training = self.module.training
        return ffn


def find_ffns(model: nn.Module, names: Mapping[str, str] | None = None) -> list[FfnSite]:
    """Return everything in `model` that looks like an FFN, whether or not it can be swapped.

    Args:
        model: Any module.
        names: The argument of `patch`. If it is given, only modules with those attributes count.
    """
    if names is None:
        sites = list(_search(model, "", model, seen=set()))
    else:
        sites = list(_find_named(model, names))
    for site in sites:
        if site.reason is None:
            site.reason = _layer_problem(site) or _choose_method(site)
    return sites


def _search(
    model: nn.Module, name: str, module: nn.Module, seen: set[nn.Module]
) -> Iterator[FfnSite]:
    """Yield the sites in `module`, which is called `name` in `model`."""
    if module in seen:
        return
    seen.add(module)
    if isinstance(module, SparseFFN) or any(isinstance(c, InlineFFN) for c in module.children()):
        yield FfnSite(model, name, module, reason=ALREADY_PATCHED)
        return
    if isinstance(getattr(module, "experts", None), nn.Module):
        yield FfnSite(model, name, module, reason="it is a mixture of experts")
        return
    result = probe_ffn(module)
    if isinstance(result, FfnForm):
        yield FfnSite(model, name, module, form=result)
        return

    has_new_children = not seen.issuperset(module.children())
    inner_sites: list[FfnSite] = []
    for child_name, child in module.named_children():
        inner_sites += _search(model, f"{name}.{child_name}".lstrip("."), child, seen)
    yield from inner_sites
    if not inner_sites and has_new_children and _looks_like_ffn(name, module):
        yield FfnSite(model, name, module, reason=result)


def _looks_like_ffn(name: str, module: nn.Module) -> bool:
    """Return whether the user will want to know why this module was not swapped."""
    if name.rpartition(".")[2] in _USUAL_FFN_NAMES:
        return True
    # The children are in the order of their creation, in which the down projection is not first.
    first = next((child for child in module.children() if layer_features(child)), None)
    for roles in possible_roles(module):
        down = module.get_submodule(roles.down)
        neurons, hidden = layer_features(down) or (0, 0)
        # Attention with fused queries, keys and values can have the shapes of a fused FFN.
        if down is not first and neurons > hidden and roles.gate_half is None:
            return True
    return False


def is_stock(module: object) -> bool:
    """Return whether the class of `module` is one of `transformers` itself."""
    return type(module).__module__.startswith("transformers.")


def _attribute(module: Any, dotted_name: str) -> Any:
    """Return an attribute such as `output.dense`, or None if there is none."""
    return reduce(lambda owner, name: getattr(owner, name, None), dotted_name.split("."), module)


def _find_named(model: nn.Module, names: Mapping[str, str]) -> Iterator[FfnSite]:
    """Yield each module that has the attributes that the user has named."""
    if (
        not isinstance(names, Mapping)
        or set(names) - {"gate"} != {"up", "activation", "down"}
        or not all(isinstance(name, str) for name in names.values())
        or len(set(names.values())) < len(names)
    ):
        raise UserError(
            "names must give a different attribute for each of 'up', 'activation', 'down' and, if "
            f"there is one, 'gate', but it is {names!r}."
        )
    roles = FfnRoles(names.get("gate"), names["up"], names["down"])
    for name, module in model.named_modules():
        parts = {role: _attribute(module, attribute) for role, attribute in names.items()}
        if any(part is None for part in parts.values()):
            continue
        site = FfnSite(model, name, module, inline=True)
        function = parts.pop("activation")
        shapes = {role: layer_features(layer) for role, layer in parts.items()}
        neurons, hidden = shapes.pop("down") or (0, 0)
        if isinstance(function, SparseFFN):
            site.reason = ALREADY_PATCHED
        elif any(shape != (hidden, neurons) for shape in shapes.values()):
            site.reason = "the named layers are not Linear layers with the shapes of an FFN"
        elif not callable(function) or not (activation := identify_activation(function)):
            site.reason = unknown_activation(function)
        else:
            site.form = FfnForm(roles, activation, activation_attribute=names["activation"])
        yield site


def _layer_problem(site: FfnSite) -> str | None:
    """Return why a `SparseFFN` cannot read the weights of this FFN's layers, or None if it can."""
    layers = site.base_layers
    are_conv1d = all(type(layer) is Conv1D for layer in layers)
    for layer in layers:
        is_plain = not is_parametrized(layer) and (
            are_conv1d
            or type(layer) in _PLAIN_CLASSES
            or (isinstance(layer, nn.Linear) and is_plain_gemm(layer))
        )
        if not is_plain or not layer.weight.is_floating_point():
            return (
                f"it holds a {type(layer).__name__}. "
                "Merge adapters, or load the model without quantization"
            )
        if transformers_internals.is_offloaded(layer):
            return "its weights are offloaded. Load the model without offloading"
        if "weight" in vars(layer):
            return "a hook computes its weight, as in torch's pruning. Make that weight permanent"
        # `accelerate` sets such a forward only to move the inputs.
        if "forward" in vars(layer) and not is_stock(site.module):
            return "the forward of one of its layers was replaced on the instance"
    return None


def _choose_method(site: FfnSite) -> str | None:
    """Set `site.inline`, or return why neither kind of sparse FFN can take this one's place."""
    form = site.form
    assert form is not None
    module = site.module
    # `accelerate` sets such a forward on the modules of a stock model, only to move their inputs.
    if "forward" in vars(module) and not is_stock(module):
        return "its forward was replaced on the instance"

    obstacle = _obstacle_to_replacing(site)
    if obstacle is None:
        return None
    if form.activation_attribute is None:
        return f"{obstacle}, and it has no activation module whose place the FFN could take"
    if any(type(layer) not in _PLAIN_CLASSES for layer in site.base_layers):
        return f"{obstacle}, and its layers are not of the class nn.Linear"
    if _shares_a_layer(site):
        return f"{obstacle}, and another module holds one of its layers too"
    site.inline = True
    return None


def _shares_a_layer(site: FfnSite) -> bool:
    """Return whether a projection has a second place, where bypassing it would be wrong."""
    layers = {layer for layer in site.linears if layer is not None}
    tables = map(torch_internals.submodule_table, site.model.modules())
    return sum(child in layers for table in tables for child in table.values()) > len(layers)


def _obstacle_to_replacing(site: FfnSite) -> str | None:
    """Return why the module has to stay in the model, or None if it can be replaced."""
    form = site.form
    assert form is not None
    if not form.is_alone:
        return "it does more than an FFN"
    if site.module is site.model:
        return "it is the whole model"
    if isinstance(site.module, nn.Sequential):
        return "it is a Sequential"
    # A hook on a module of the user's own may need more of it than a `PatchedFFN` has.
    if torch_internals.has_forward_hooks(site.module) and not is_stock(site.module):
        return "it has hooks"
    if taken := PatchedFFN.reserved_names() & {*form.roles[:3], form.dropout}:
        return f"a SparseFFN has an attribute {taken.pop()!r} of its own"
    return None

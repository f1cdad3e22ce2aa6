"""Find the linear layers of a model's transformer blocks, and choose those to compress."""

import fnmatch
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sparsetrain.common.errors import UserError
from sparsetrain.compat import transformers_internals
from sparsetrain.models.streamed import StreamedModel

_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}

# Weights outside every known layer get a warning above this fraction of the blocks' weights.
# Routers and small convolutions stay below it.
_UNKNOWN_WEIGHTS_LIMIT = 0.1

log = logging.getLogger(__name__)


class LinearLayer(NamedTuple):
    """One weight matrix of a transformer block: an `nn.Linear`, a `Conv1D`, or one expert's."""

    name: str
    """The module's name. An expert's is such as `model.layers.0.mlp.experts.3.down_proj`."""
    parameter: str
    """The name of the parameter that holds the matrix."""
    expert: int | None
    """The index of the matrix, if the parameter is a stack of experts."""
    transposed: bool
    """Whether the matrix is stored as [in_features, out_features]."""
    out_features: int
    in_features: int

    @property
    def is_routed(self) -> bool:
        """Whether a router chooses this layer's tokens. A shared expert gets them all."""
        return self.expert is not None or re.search(r"experts?[._]\d", self.name) is not None

    def weight(self, parameter: Tensor) -> Tensor:
        """Return this layer's matrix in `parameter`, as a view [out_features, in_features]."""
        matrix = parameter if self.expert is None else parameter[self.expert]
        return matrix.T if self.transposed else matrix


def _describe_layer(
    name: str, parameter: str, shape: Sequence[int], *, transposed: bool, expert: int | None = None
) -> LinearLayer:
    """Return the `LinearLayer` for a matrix that is stored with this `shape`."""
    out_features, in_features = shape[::-1] if transposed else shape
    return LinearLayer(name, parameter, expert, transposed, out_features, in_features)


def _find_expert_layers(name: str, experts: nn.Module) -> list[LinearLayer]:
    """Return a layer for each expert in each stacked parameter [experts, rows, columns]."""
    return [
        _describe_layer(
            f"{name}.{expert}.{projection}",
            f"{name}.{projection}",
            stack.shape[1:],
            transposed=transformers_internals.has_transposed_experts(experts),
            expert=expert,
        )
        for projection, stack in experts.named_parameters(recurse=False)
        if stack.dim() == 3
        for expert in range(len(stack))
    ]


def find_layers(model: StreamedModel, block: int) -> list[LinearLayer]:
    """Return the linear layers of one transformer block.

    A matrix's layout follows from its module's class and never from its shape, which may be square.
    """
    layers = []
    for name, module in model.blocks[block].named_modules(prefix=f"{model.prefix}.{block}"):
        if isinstance(module, nn.Linear | Conv1D):
            transposed = not isinstance(module, nn.Linear)
            shape = module.weight.shape
            layers.append(_describe_layer(name, f"{name}.weight", shape, transposed=transposed))
        elif transformers_internals.is_expert_stack(module):
            layers += _find_expert_layers(name, module)
    return layers


def find_all_layers(model: StreamedModel) -> list[LinearLayer]:
    """Return the linear layers of all transformer blocks, in order."""
    return [layer for block in range(len(model.blocks)) for layer in find_layers(model, block)]


def warn_of_unknown_weights(model: StreamedModel) -> None:
    """Warn if many of the blocks' weights lie in matrices that `find_layers` does not recognize."""
    known = {layer.parameter for layer in find_all_layers(model)}
    sizes = {
        name: parameter.numel()
        for name, parameter in model.blocks.named_parameters(model.prefix)
        if parameter.dim() > 1
    }
    unknown = {name: size for name, size in sizes.items() if name not in known}
    fraction = sum(unknown.values()) / max(sum(sizes.values()), 1)
    if fraction > _UNKNOWN_WEIGHTS_LIMIT:
        log.warning(
            "Warning: %.0f%% of the blocks' weights, such as %s, are in no known kind of layer, "
            "and are left out.",
            100 * fraction,
            max(unknown, key=lambda name: unknown[name]),
        )


def _exclusion_reason(model: StreamedModel, layer: LinearLayer) -> str | None:
    """Return why layers like this one are never compressed, or None if it may be."""
    if len(model.aliases[layer.parameter]) > 1:
        return "their weights are tied to others"
    if layer.expert is None and _ROUTER_NAMES.intersection(layer.name.split(".")):
        return "they are routers, which choose experts"
    return None


def _match_skipped(layers: Sequence[LinearLayer], skip: Sequence[str], verb: str) -> set[str]:
    """Return the parameters of the layers whose names end in one of the `skip` patterns."""
    skipped: set[str] = set()
    for pattern in skip:
        matched = {
            layer.parameter
            for layer in layers
            if fnmatch.fnmatchcase(f".{layer.name}", f"*.{pattern}")
        }
        if not matched:
            examples = ", ".join(layer.name for layer in layers[-2:])
            raise UserError(f"--skip {pattern} matches no layer to {verb}, such as {examples}.")
        skipped |= matched
    return skipped


def choose_layers(model: StreamedModel, skip: Sequence[str], verb: str) -> list[list[LinearLayer]]:
    """Return the layers to compress, in a list for each transformer block.

    Routers, tied weights and the layers that match `skip` are left out. Experts that load as one
    tensor are taken or left out together. `verb` names the job in messages, as in "quantize".
    """
    blocks = [find_layers(model, block) for block in range(len(model.blocks))]
    all_layers = [layer for layers in blocks for layer in layers]
    skipped = _match_skipped(all_layers, skip, verb)

    reasons = {layer: _exclusion_reason(model, layer) for layer in all_layers}
    for reason in sorted(set(filter(None, reasons.values()))):
        names = [layer.name for layer in all_layers if reasons[layer] == reason]
        log.info("%d layer(s) such as %s stay as they are: %s.", len(names), names[0], reason)

    chosen = [
        [layer for layer in layers if layer.parameter not in skipped and reasons[layer] is None]
        for layers in blocks
    ]
    if not any(chosen):
        raise UserError(f"{model.name} has no layer left to {verb}.")
    return chosen

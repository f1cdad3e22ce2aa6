"""The weight matrices of a block, and the inputs that they meet as it runs.

Products are caught as they are called, not by hooks on modules: a mixture's experts are slices of one tensor.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from sparsetrain.models.streamed import StreamedModel

# Where a product has its input and its weight.
_PRODUCTS = {F.linear: (0, 1), torch.addmm: (1, 2)} | dict.fromkeys(
    (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__), (0, 1)
)
_NOTICED_SHARE = 0.1  # routers and small convolutions stay below it

log = logging.getLogger(__name__)


class Layer(NamedTuple):
    name: str
    """A module's, or such as `model.layers.0.mlp.experts.3.down_proj` for a slice."""
    parameter: str
    expert: int | None
    transposed: bool
    """Whether it is held as [inputs, outputs]."""
    outputs: int
    inputs: int

    def weight(self, parameter: Tensor) -> Tensor:
        """A view, [outputs, inputs]."""
        matrix = parameter if self.expert is None else parameter[self.expert]
        return matrix.T if self.transposed else matrix


def find_layers(model: StreamedModel, block: int) -> list[Layer]:
    """The layout follows from a module's type, never from its shape."""
    layers = []
    for name, module in model.blocks[block].named_modules(prefix=f"{model.prefix}.{block}"):
        if isinstance(module, nn.Linear):
            layers.append(Layer(name, f"{name}.weight", None, False, *module.weight.shape))
        elif isinstance(module, Conv1D):
            layers.append(Layer(name, f"{name}.weight", None, True, *module.weight.shape[::-1]))
        elif hasattr(
            module, "is_transposed"
        ):  # set on the experts that transformers can run one by one
            for leaf, stack in module.named_parameters(recurse=False):
                if stack.dim() == 3:
                    shape = stack.shape[:0:-1] if module.is_transposed else stack.shape[1:]
                    facts = bool(module.is_transposed), *shape
                    layers += [
                        Layer(f"{name}.{e}.{leaf}", f"{name}.{leaf}", e, *facts)
                        for e in range(len(stack))
                    ]
    return layers


def warn_of_other_matrices(model: StreamedModel) -> None:
    known = {
        layer.parameter for block in range(len(model.blocks)) for layer in find_layers(model, block)
    }
    sizes = {
        name: p.numel() for name, p in model.blocks.named_parameters(model.prefix) if p.dim() > 1
    }
    others = {name: size for name, size in sizes.items() if name not in known}
    if (share := sum(others.values()) / max(sum(sizes.values()), 1)) > _NOTICED_SHARE:
        log.warning(
            "Warning: %.0f%% of the blocks' weights, such as %s, are in no layer that we know, and are left out.",
            100 * share,
            max(others, key=others.__getitem__),
        )


class Watcher(TorchFunctionMode):
    """While it is entered, calls `meet(layer, x)` before each product of one of `layers`, which must be loaded."""

    def __init__(
        self, model: StreamedModel, layers: Sequence[Layer], meet: Callable[[Layer, Tensor], None]
    ) -> None:
        super().__init__()
        weights = [layer.weight(model.module.get_parameter(layer.parameter)) for layer in layers]
        self._layers = {
            weight.data_ptr(): layer for weight, layer in zip(weights, layers, strict=True)
        }
        self._meet = meet

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (places := _PRODUCTS.get(func)) and len(args) > places[1]:
            x, weight = (args[place] for place in places)
            layer = self._layers.get(weight.data_ptr())
            if (
                layer
                and x.shape[-1] == layer.inputs
                and weight.numel() == layer.inputs * layer.outputs
            ):
                self._meet(layer, x)
        return func(*args, **kwargs or {})

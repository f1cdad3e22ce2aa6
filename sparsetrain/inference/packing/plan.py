"""Which of a model's matrices can be packed, which can share a product, and the form in which each is fastest."""

import dis
import inspect
from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sparsetrain.atlas.formats import BY_COLUMN, DENSE, RLC_CSC, THREE_LAYER, Use, fastest_form
from sparsetrain.compat import torch_internals
from sparsetrain.formats.rlc_csc import UNIT
from sparsetrain.inference.packing.fused_linear import JointPart
from sparsetrain.models.streamed import find_blocks
from sparsetrain.models.thresholding import hookable
from sparsetrain.models.thresholds import calibrated_sparsity, read_thresholds
from sparsetrain.nn import FmmLinear, SparseFFN
from sparsetrain.nn.packed_linear import PackedLinear

LEAST_ZEROS = 0.45  # a little under half, which rows of an odd length cannot have
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_BUILDING = ("__init__", "_init_weights")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Plan(NamedTuple):
    zeros: dict[str, float]
    """Their share in each layer that another module could replace."""
    obstacles: dict[str, str]
    """Why none could replace each other layer."""
    thresholds: dict[str, float]
    input_density: float
    """Of the layers that have a threshold."""

    def is_pruned(self, name: str) -> bool:
        return self.zeros.get(name, 0.0) >= LEAST_ZEROS


def matrix(layer: Any) -> Tensor:
    """[outputs, inputs]. The layout follows from a module's type, never from its shape."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


def holds_matrices(module: nn.Module) -> bool:
    """The attribute is set on stacks of experts."""
    return isinstance(module, nn.Linear | Conv1D) or hasattr(module, "is_transposed")


def is_hooked(module: nn.Module) -> bool:
    return "forward" in vars(module) or torch_internals.has_forward_hooks(module)


def _weights_read_by(kind: type) -> set[str]:
    """Each NAME for which a method of the class says `.NAME.weight`, other than to build a model."""
    methods = (
        method
        for base in kind.__mro__
        for name, method in vars(base).items()
        if name not in _BUILDING
    )
    codes = [inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method)]
    steps = (pair for code in codes for pair in pairwise(dis.get_instructions(code)))
    return {
        owner.argval
        for owner, step in steps
        if step.argval == "weight" and owner.opname == "LOAD_ATTR"
    }


def _obstacle(layer: Any, name: str, read: set[str], uses: Counter[int]) -> str | None:
    if not isinstance(layer, nn.Linear | Conv1D):
        return "it is a stack of experts"
    if name.rpartition(".")[2] in read:
        return "another module reads its weight"
    if type(layer) not in (nn.Linear, FmmLinear, Conv1D):
        return f"it is a {type(layer).__name__}"
    if is_hooked(layer) or layer.weight.is_meta:
        return "it has hooks, or is quantized or offloaded"
    if layer.weight.dtype not in _FLOATS or not layer.weight.numel():
        return "its weight is no matrix of floats"
    return "its weight is tied to another layer's" if uses[id(layer.weight)] > 1 else None


def make_plan(model: Any, thresholds: bool = True) -> Plan:
    """Layers that were swapped earlier are in neither part."""
    applied = (
        (hookable(model, read_thresholds(model.config)), 1 - calibrated_sparsity(model.config))
        if thresholds
        else ({}, 1.0)
    )
    plan, prefix = Plan({}, {}, *applied), find_blocks(model)[0]
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    read = {
        name
        for kind in {type(module) for module in model.modules()}
        for name in _weights_read_by(kind)
    }
    done = {
        inner for part in model.modules() if isinstance(part, JointPart) for inner in part.modules()
    }
    done |= {
        layer
        for block in model.modules()
        if isinstance(block, SparseFFN)
        for layer in block._layers()
        if layer
    }
    for name, layer in model.named_modules():
        if not holds_matrices(layer) or layer in done:
            continue
        if not name.startswith(f"{prefix}."):
            plan.obstacles[name] = "it is outside the blocks"
        elif reason := _obstacle(layer, name, read, uses):
            plan.obstacles[name] = reason
        else:
            weight = matrix(layer)
            plan.zeros[name] = 1 - int(weight.count_nonzero()) / weight.numel()
    return plan


def is_packed(model: nn.Module) -> bool:
    return any(isinstance(module, PackedLinear | SparseFFN) for module in model.modules())


def products(model: nn.Module, plan: Plan, names: list[str]) -> list[list[str]]:
    """Group the layers. Siblings share a product if they are alike, have one threshold, and are all or none pruned."""

    def kind(name: str) -> object:
        layer: Any = model.get_submodule(name)
        alike = matrix(layer).shape[1], layer.weight.dtype, layer.weight.device, layer.bias is None
        return plan.is_pruned(name), plan.thresholds.get(name), alike

    groups, left = [], dict.fromkeys(names)
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in names):
        for leaves in _SIBLINGS:
            group = [f"{parent}.{leaf}" for leaf in leaves]
            if all(name in left for name in group) and len({kind(name) for name in group}) == 1:
                groups.append(group)
                for name in group:
                    del left[name]
    return groups + [[name] for name in left]


def choose_form(
    model: nn.Module, plan: Plan, group: list[str], batch: int, only_gains: bool
) -> str:
    """A pruned product is packed even where dense is faster, unless `only_gains`."""
    weights = [matrix(model.get_submodule(name)) for name in group]
    size, skips = sum(weight.numel() for weight in weights), group[0] in plan.thresholds
    zeros = sum(
        weight.numel() * plan.zeros[name] for name, weight in zip(group, weights, strict=True)
    )
    forms = [DENSE, BY_COLUMN] if skips and not sum(map(len, weights)) % UNIT else [DENSE]
    if plan.is_pruned(group[0]):
        forms = [*(forms if only_gains else []), THREE_LAYER, RLC_CSC]
    return fastest_form(
        forms, Use(size, 1 - zeros / size, plan.input_density if skips else 1.0, batch)
    )

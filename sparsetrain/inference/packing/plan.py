"""Decide which of a model's linear layers can be swapped, which are fused, and in what format."""

from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sparsetrain.atlas.formats import LayerWorkload
from sparsetrain.compat import torch_internals, transformers_internals
from sparsetrain.formats.packed import BITS_DTYPE
from sparsetrain.inference.packing.fused_linear import FusedLinearPart
from sparsetrain.inference.packing.weight_reads import find_weight_reads
from sparsetrain.models.streamed import find_transformer_blocks
from sparsetrain.models.thresholds import (
    applicable_thresholds,
    calibrated_sparsity,
    sparse_ffn_layers,
)
from sparsetrain.nn import FmmLinear
from sparsetrain.ops.packed import WeightFormat
from sparsetrain.ops.weight_formats import WEIGHT_FORMATS, fastest_format

MIN_PRUNED_ZEROS = 0.45
"""A layer with this share of zeros is pruned. Rows of an odd length cannot have exactly half."""

# The layers of one parent module that read the same input, in the order in which they are called.
_FUSABLE_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class PackingPlan(NamedTuple):
    """What was found out about a model's layers, each by its name in `named_modules()`."""

    zeros: dict[str, float]
    """The share of zero weights in each layer that can be swapped."""
    unsupported: dict[str, str]
    """For each of the other layers, the reason why it cannot be swapped."""
    thresholds: dict[str, float]
    """The activation threshold of each layer that has one."""
    input_density: float
    """The share of the inputs that is expected to pass a threshold."""

    def is_pruned(self, name: str) -> bool:
        """Return whether the layer can be swapped, and has enough zeros to be packed."""
        return self.zeros.get(name, 0.0) >= MIN_PRUNED_ZEROS


def weight_matrix(layer: Any) -> Tensor:
    """Return a layer's weight as [outputs, inputs]. GPT-2's `Conv1D` stores the transpose."""
    weight = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def is_linear_or_experts(module: nn.Module) -> bool:
    """Return whether the module is a dense linear layer, or a stack of experts' weights."""
    return isinstance(module, nn.Linear | Conv1D) or transformers_internals.is_expert_stack(module)


def is_hooked(module: nn.Module) -> bool:
    """Return whether the module has forward hooks, or a `forward` set on the instance."""
    return "forward" in vars(module) or torch_internals.has_forward_hooks(module)


def _swap_unsupported_reason(
    layer: Any, weight_is_read: bool, parameter_uses: Counter[int]
) -> str | None:
    """Return why a layer of a transformer block cannot be swapped, or None if it can."""
    if not isinstance(layer, nn.Linear | Conv1D):
        return "it is a stack of experts"
    if weight_is_read:
        return "another module reads its weight"
    if type(layer) not in (nn.Linear, FmmLinear, Conv1D):
        return f"it is a {type(layer).__name__}"
    if is_hooked(layer) or layer.weight.is_meta:
        return "it has hooks, or is quantized or offloaded"
    if layer.weight.dtype not in BITS_DTYPE or not layer.weight.numel():
        return "its weight is no matrix of floats"
    if parameter_uses[id(layer.weight)] > 1:
        return "its weight is tied to another layer's"
    return None


def _already_swapped(model: nn.Module) -> set[nn.Module]:
    """Return the modules that belong to a fused matmul or to a `SparseFFN`."""
    fused_parts = (module for module in model.modules() if isinstance(module, FusedLinearPart))
    return {inner for part in fused_parts for inner in part.modules()} | sparse_ffn_layers(model)


def make_plan(model: Any, thresholds: bool = True) -> PackingPlan:
    """Examine the model's layers, without changing it. Layers swapped earlier are left out.

    Args:
        model: A `transformers` model.
        thresholds: Whether the model's activation thresholds play a part.
    """
    plan = PackingPlan(
        zeros={},
        unsupported={},
        thresholds=applicable_thresholds(model, log_skipped=False) if thresholds else {},
        input_density=1 - calibrated_sparsity(model.config) if thresholds else 1.0,
    )
    blocks_name, _ = find_transformer_blocks(model)
    parameters = model.named_parameters(remove_duplicate=False)
    parameter_uses = Counter(id(parameter) for _, parameter in parameters)
    read_names = find_weight_reads(model)
    already_swapped = _already_swapped(model)

    for name, layer in model.named_modules():
        if not is_linear_or_experts(layer) or layer in already_swapped:
            continue
        weight_is_read = name.rpartition(".")[2] in read_names
        if not name.startswith(f"{blocks_name}."):
            plan.unsupported[name] = "it is outside the blocks"
        elif reason := _swap_unsupported_reason(layer, weight_is_read, parameter_uses):
            plan.unsupported[name] = reason
        else:
            weight = weight_matrix(layer)
            plan.zeros[name] = 1 - int(weight.count_nonzero()) / weight.numel()
    return plan


def sibling_groups(names: list[str]) -> list[list[str]]:
    """Return the complete sets of siblings that read the same input, among the named layers."""
    available = set(names)
    groups = (
        [f"{parent}.{sibling}" for sibling in siblings]
        for parent in dict.fromkeys(name.rpartition(".")[0] for name in names)
        for siblings in _FUSABLE_SIBLINGS
    )
    return [group for group in groups if available.issuperset(group)]


def group_layers(model: nn.Module, plan: PackingPlan, names: list[str]) -> list[list[str]]:
    """Divide the named layers into groups that each run as one matmul. The fused ones come first.

    Siblings are fused if their weights can be concatenated, they have the same threshold, and all
    or none of them are pruned.
    """

    def fusion_key(name: str) -> object:
        layer: Any = model.get_submodule(name)
        weight = weight_matrix(layer)
        layout = (weight.shape[1], weight.dtype, weight.device, layer.bias is None)
        return plan.is_pruned(name), plan.thresholds.get(name), layout

    fused_groups = [
        group for group in sibling_groups(names) if len(set(map(fusion_key, group))) == 1
    ]
    fused = {name for group in fused_groups for name in group}
    return fused_groups + [[name] for name in names if name not in fused]


def choose_format(
    model: nn.Module, plan: PackingPlan, group: list[str], batch: int, *, always_pack: bool
) -> WeightFormat | None:
    """Return the fastest format for a group's matmul at this batch size, or None to stay dense.

    With `always_pack`, a pruned matmul is packed even where dense is faster, to save memory.
    """
    weights = {name: weight_matrix(model.get_submodule(name)) for name in group}
    outputs = sum(len(weight) for weight in weights.values())
    weight_count = sum(weight.numel() for weight in weights.values())
    zero_count = sum(weight.numel() * plan.zeros[name] for name, weight in weights.items())
    has_threshold = group[0] in plan.thresholds
    workload = LayerWorkload(
        weights=weight_count,
        weight_density=1 - zero_count / weight_count,
        input_density=plan.input_density if has_threshold else 1.0,
        tokens=batch,
    )

    is_pruned = plan.is_pruned(group[0])
    must_pack = is_pruned and always_pack
    eligible = {"pruned": is_pruned, "thresholded": has_threshold and not must_pack, None: False}
    candidates = [
        weight_format
        for weight_format in WEIGHT_FORMATS.values()
        if eligible[weight_format.chosen_for] and outputs % weight_format.output_multiple == 0
    ]
    return fastest_format(candidates, workload, allow_dense=not must_pack)

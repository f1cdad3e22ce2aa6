"""Arrange a `transformers` model for decoding: pack what is pruned, and skip what a ReLU or a threshold silences."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sparsetrain.atlas.formats import DENSE, RLC_CSC, THREE_LAYER
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explaining_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.inference.packing.fused_linear import Joint, JointPart
from sparsetrain.inference.packing.plan import (
    LEAST_ZEROS,
    Plan,
    choose_form,
    holds_matrices,
    is_hooked,
    is_packed,
    make_plan,
    matrix,
    products,
)
from sparsetrain.models.padding import Padding
from sparsetrain.models.patching import relu_blocks
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.nn.report import PatchReport, explain
from sparsetrain.nn.thresholded import ColumnLinear

NO_GAIN = "it is too small to gain from packing, or the batch too large"
_USUAL_BATCH = 16  # of a model without thresholds
_NO_SKIPPING = "that takes a single prompt, and outputs that are a multiple of 8"
_UNPRUNED = "it is not pruned"
_REASONS = "_sparsetrain_left_dense"  # an attribute of the model


class _SavedAsConv1D(nn.Module):
    """GPT-2's checkpoints hold a weight as [inputs, outputs]."""

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination[f"{prefix}weight"].T.contiguous()


class PackedConv1D(_SavedAsConv1D, PackedLinear):
    pass


class ColumnConv1D(_SavedAsConv1D, ColumnLinear):
    pass


def _product(weight: Tensor, bias: Tensor | None, form: str, conv: bool) -> nn.Module:
    if form in (THREE_LAYER, RLC_CSC):
        packed = ThreeLayer.from_dense(weight) if form == THREE_LAYER else RlcCsc.from_dense(weight)
        return (PackedConv1D if conv else PackedLinear)(packed, bias)
    kind = nn.Linear if form == DENSE else ColumnConv1D if conv else ColumnLinear
    layer = kind(weight.shape[1], len(weight), bias is not None, "meta")
    layer.weight = nn.Parameter(weight if form == DENSE else weight.T.contiguous().T, False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, False)
    return layer


def _replace(model: nn.Module, names: list[str], form: str, device: torch.device | None) -> None:
    """Only these layers are ever dense on `device`."""
    layers: list[Any] = [model.get_submodule(name) for name in names]
    weight = torch.cat([matrix(layer).to(device) for layer in layers])
    bias = (
        None
        if layers[0].bias is None
        else torch.cat([layer.bias.detach().to(device) for layer in layers])
    )
    product = _product(weight, bias, form, isinstance(layers[0], Conv1D))
    if len(names) == 1:
        model.set_submodule(names[0], product)
        return
    joint = Joint(product, [layer.out_features for layer in layers])
    for part, name in enumerate(names):
        model.set_submodule(name, JointPart(joint, part))


def _split(model: nn.Module, plan: Plan, pruned: set[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the ReLU blocks that will skip what is silent, and the layers that are in none of them.

    A gated block then reads one matrix of its three, which is less than all three packed. Without a gate, a pruned
    block reads about as much either way, so it is packed. A `SparseFFN` applies no threshold.
    """
    names = {layer: name for name, layer in model.named_modules()}
    sites, free = {}, list(plan.zeros)
    for name, site in relu_blocks(model).items():
        inner = {names[layer] for layer in site.linears if layer is not None}
        gains = site.linears[0] is not None or not inner & pruned
        gains &= not any(plan.thresholds.get(layer) for layer in inner)
        if gains and inner <= plan.zeros.keys() and (site.inline or not is_hooked(site.module)):
            sites[name], free = site, [other for other in free if other not in inner]
    return sites, free


def require_something_to_skip(model: nn.Module, plan: Plan | None = None) -> None:
    plan = plan or make_plan(model)
    if (
        any(map(plan.is_pruned, plan.zeros))
        or _split(model, plan, set())[0]
        or is_packed(model)
        or plan.thresholds
    ):
        return
    what = getattr(model, "name_or_path", "") or type(model).__name__
    if not plan.zeros:
        raise UserError(f"No layer of {what} can be packed. {' '.join(explain(plan.obstacles))}")
    raise UserError(
        f"{what} is not pruned: packing needs {LEAST_ZEROS:.0%} zeros in a layer, and its sparsest has "
        f"{max(plan.zeros.values()):.0%}. Prune it with `sparsetrain prune`, or run it as it is."
    )


def _note(model: nn.Module, blocks: int) -> str:
    notes = (
        [f"{blocks} of them are whole ReLU blocks, which read only the neurons that fire."]
        if blocks
        else []
    )
    if packed := [layer.packed for layer in model.modules() if isinstance(layer, PackedLinear)]:
        size, dense = (
            sum(w.nbytes for w in packed),
            sum(w.shape.numel() * w.dtype.itemsize for w in packed),
        )
        notes.append(
            f"The packed weights take {size / 2**20:,.1f} MiB, {size / dense:.0%} of their dense size."
        )
    return " ".join(notes)


def _refuse_weights(*_: Any) -> None:
    raise UserError(
        "A packed model takes no new weights. Load them into a stock model, and pack that."
    )


@torch.inference_mode(False)  # so that the model can still be cast and moved
@torch.no_grad()
@explaining_out_of_memory("The model does not fit on the device, even packed.")
def arrange(
    model: Any,
    device: torch.device | None,
    *,
    dense_because: str | None = None,
    only_gains: bool = False,
    batch: int | None = None,
    thresholds: bool = True,
    relu: bool = True,
    insist: bool = False,
) -> PatchReport:
    """Layers that read the same input come to share a product, whether they are packed or not.

    `dense_because` is a reason to pack nothing. With `only_gains`, a product is packed only where that is faster.
    `batch` is the one to expect. Without `thresholds`, the model's own play no part.
    `insist` refuses a model with nothing to skip.
    """
    plan = make_plan(model, thresholds)
    batch = batch or (1 if plan.thresholds else _USUAL_BATCH)
    if insist:
        require_something_to_skip(model, plan)
    pruned = set() if dense_because else {name for name in plan.zeros if plan.is_pruned(name)}
    sites, free = _split(model, plan, pruned) if relu else ({}, list(plan.zeros))
    forms, groups = dict[str, str](), products(model, plan, free)
    for group in groups:
        forms |= dict.fromkeys(
            group, DENSE if dense_because else choose_form(model, plan, group, batch, only_gains)
        )
    groups = [group for group in groups if len(group) > 1 or forms[group[0]] != DENSE]
    if groups:  # before it could have overwritten anything
        model.register_load_state_dict_pre_hook(_refuse_weights)
    with progress("Packing", len(groups)) as bar:
        for done, group in enumerate(groups):
            bar.update(done)
            _replace(model, group, forms[group[0]], device)
    for site in sites.values():
        site.replace(Padding(nn.Module(), []))  # no controller counts the padding
    model.to(device).eval().requires_grad_(False)
    for block in model.modules():
        if isinstance(block, SparseFFN) and not block.silu_share and relu:
            block.prepare_for_decoding()
    reasons = dict.fromkeys(
        plan.thresholds, f"it skips no columns, since {dense_because or _NO_SKIPPING}"
    )
    reasons |= dict.fromkeys(filter(plan.is_pruned, free), dense_because or NO_GAIN)
    skipped = {name: reasons.get(name, _UNPRUNED) for name in free if forms[name] == DENSE}
    skipped |= plan.obstacles
    setattr(model, _REASONS, getattr(model, _REASONS, {}) | skipped)
    return PatchReport(
        [*(name for name in free if forms[name] != DENSE), *sites],
        skipped,
        "layers",
        _note(model, len(sites)),
    )


def describe_layers(
    model: nn.Module, tokens: int, thresholded: Collection[str] = ()
) -> dict[str, str]:
    """What computes each layer, or each sparse block, in a step of this many tokens."""
    reasons, found = getattr(model, _REASONS, {}), {}
    inner: set[nn.Module | None] = set()
    for module in model.modules():
        if isinstance(module, SparseFFN):
            inner.update(module._layers())
        elif isinstance(module, Joint):
            inner.add(module.product)
    for name, module in model.named_modules():
        product = module.joint.product if isinstance(module, JointPart) else module
        if module in inner:
            continue
        skips = isinstance(product, ColumnLinear) and name in thresholded and not is_hooked(product)
        if isinstance(product, PackedLinear | SparseFFN) or skips:
            found[name] = product.describe(tokens)
        elif isinstance(product, ColumnLinear):
            found[name] = "dense: its threshold is turned off, or it has hooks"
        elif holds_matrices(product):
            found[name] = f"dense: {reasons.get(name, 'the model is not packed')}"
    return found

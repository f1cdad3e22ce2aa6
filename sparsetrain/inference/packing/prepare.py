"""Swap a `transformers` model's layers for ones that skip zeros in decoding.

Pruned layers are packed, layers with a threshold become column-major, ReLU FFNs become sparse, and
layers that read the same input are fused. Quantized layers stay packed. The public `pack` and
`load_packed` are here.
"""

import logging
import numbers
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sparsetrain.common.console import progress
from sparsetrain.common.devices import choose_device, choose_dtype, explain_out_of_memory
from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.formats.packed import PackedWeight
from sparsetrain.inference.packing.fused_linear import FusedLinear, FusedLinearPart
from sparsetrain.inference.packing.plan import (
    MIN_PRUNED_ZEROS,
    PackingPlan,
    choose_format,
    group_layers,
    is_hooked,
    is_linear_or_experts,
    make_plan,
    weight_matrix,
)
from sparsetrain.inference.packing.quantized_ffn import QuantizedReluFFN
from sparsetrain.inference.packing.quantized_layers import (
    can_stay_packed,
    has_compressed_layers,
    swap_compressed_layers,
)
from sparsetrain.inference.packing.quantized_layout import (
    lay_out_quantized_layers,
    thresholds_skip_nothing_reason,
)
from sparsetrain.models.load import (
    expand_compressed_layers,
    load_as_stored,
    must_expand_zero_points,
)
from sparsetrain.models.padding import Padding
from sparsetrain.models.patching import find_relu_ffns
from sparsetrain.models.thresholds import applicable_thresholds, sparse_ffn_layers
from sparsetrain.nn import SparseFFN
from sparsetrain.nn.packed_linear import ColumnMajorLinear, PackedLinear
from sparsetrain.nn.report import PatchReport, describe_skipped
from sparsetrain.ops.packed import WeightFormat, kernel_unsupported_reason
from sparsetrain.runs.opening import open_architecture, open_model

log = logging.getLogger(__name__)

PackMode = Literal["always", "if_faster", "never"]

_DEFAULT_BATCH = 16
_DEFAULT_BATCH_WITH_THRESHOLDS = 1
_NO_GAIN = "it is too small to gain from packing, or the batch too large"
_CANNOT_SKIP = "that takes a single prompt, and outputs that are a multiple of 8"
# The attribute in which a model keeps the reason why each dense layer is dense.
_DENSE_REASONS = "_sparsetrain_left_dense"


def pack(
    model: PreTrainedModel, *, device: torch.device | str | None = None, batch: int | None = None
) -> PatchReport:
    """Pack a model's pruned layers and make its ReLU FFNs sparse, in place and for inference only.

    A model with no pruned or still packed layer, no ReLU FFN and no threshold is refused, and then
    stays unchanged.

    Args:
        model: A `transformers` model.
        device: If given, each layer is packed there, and the rest of the model follows.
        batch: The number of prompts to expect. Each layer gets the format that is fastest for it.
            The default is 1 for quantized layers and a model with thresholds, and otherwise 16.

    Returns:
        The names of the swapped layers, and the reason why each other layer was skipped.
    """
    if not isinstance(model, PreTrainedModel):
        raise UserError(
            f"pack takes a transformers model, not a {type(model).__name__}. "
            "load_packed takes a name."
        )
    target = None if device is None else choose_device(str(device))
    _check_batch(batch)
    return prepare_for_decode(model, target, batch=batch, strict=True).log()


def load_packed(
    source: str | Path,
    *,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
    batch: int | None = None,
) -> PreTrainedModel:
    """Load a model and `pack` it. The device holds only one dense matmul's weight at a time.

    Weights that are stored in 4 or 8 bits stay so.

    Args:
        source: A model folder, a Hub name, a run or a checkpoint.
        device: `auto` is the first GPU if there is one.
        dtype: `auto` is bf16 on a GPU that has it, and otherwise fp32.
        batch: The number of prompts to expect, as for `pack`.
    """
    if not isinstance(source, str | Path):
        raise UserError(
            f"load_packed takes a name, not a {type(source).__name__}. "
            "pack takes a model in memory."
        )
    device, dtype = resolve_device_and_dtype(device, dtype)
    _check_batch(batch)
    model = load_on_cpu(source, dtype)
    report = prepare_for_decode(model, device, batch=batch, strict=True)
    log.info("%s", report)
    return model


def load_for_generate(
    source: str | Path,
    device: torch.device,
    dtype: torch.dtype,
    *,
    pack: PackMode,
    batch: int,
    thresholds: bool,
) -> PreTrainedModel:
    """Load and prepare a model for `generate`, and warn if it runs dense against expectation."""
    model = load_on_cpu(source, dtype, keep_packed=pack != "never")
    if pack == "never":
        prepare_for_decode(model, device, pack=pack)
        return model
    is_quantized = has_compressed_layers(model)
    if is_quantized and device.type == "cpu" and pack == "if_faster":
        log.warning(
            "The quantized weights stay packed, which saves memory but is slow on a CPU. For "
            "speed, add --no-pack. In Python, load the model with models.load_model first."
        )
    report = prepare_for_decode(
        model, device, pack=pack, strict=pack == "always", batch=batch, thresholds=thresholds
    )

    no_packing_reason = _no_packing_reason(model, device, pack)
    in_force = applicable_thresholds(model, log_skipped=False) if thresholds else {}
    pruned_but_dense = list(report.skipped.values()).count(no_packing_reason or _NO_GAIN)
    if pruned_but_dense:
        reason = no_packing_reason or (
            "they are too small to gain from packing, or the batch too large"
        )
        message = (
            f"{pruned_but_dense} pruned layers of {source} run dense, which is faster here: "
            f"{reason}."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
    elif no_skipping_reason := thresholds_skip_nothing_reason(model, in_force, batch):
        message = (
            f"The thresholds of {source} apply, but skip no quantized weights: "
            f"{no_skipping_reason}."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
    elif report.swapped:
        return model
    elif in_force:
        reason = no_packing_reason or "skipping needs batch 1"
        message = f"The thresholds of {source} apply, but skip no weights: {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    elif getattr(model.config, "quantization_config", None):
        log.warning(
            "%s is not quantized to plain groups of 4 or 8 bits, so it runs expanded.", source
        )
    else:
        log.warning("%s has no pruned layer and no ReLU FFN, so it runs dense.", source)
    return model


def resolve_device_and_dtype(
    device: torch.device | str, dtype: torch.dtype | str
) -> tuple[torch.device, torch.dtype]:
    """Check a device and a dtype that a user gave as objects or by name, and resolve `auto`."""
    resolved_device = choose_device(str(device))
    return resolved_device, choose_dtype(str(dtype).removeprefix("torch."), resolved_device)


def _check_batch(batch: int | None) -> None:
    if batch is not None and (not isinstance(batch, numbers.Integral) or batch < 1):
        raise UserError(f"batch is the number of prompts to expect, 1 or more, not {batch!r}.")


def load_on_cpu(
    source: str | Path, dtype: torch.dtype, keep_packed: bool = True
) -> PreTrainedModel:
    """Load the model on the CPU, from where its layers move to the device one at a time."""
    if keep_packed and can_stay_packed(config := open_architecture(source)):
        model = load_as_stored(source, dtype)
        if must_expand_zero_points(config):
            message = (
                f"{source} runs expanded: weights with zero points stay packed only with "
                "compressed-tensors 0.21 or later."
            )
            warnings.warn(message, FallbackWarning, stacklevel=3)
        elif not has_compressed_layers(model):
            expand_compressed_layers(model)
    else:
        model = open_model(source, "cpu", dtype)
    # `generate` finds the tokenizer by this name, even if the working directory has changed.
    model.name_or_path = str(Path(source).absolute()) if Path(source).exists() else str(source)
    return model


@torch.inference_mode(False)  # Inference tensors could not be cast or moved later.
@torch.no_grad()
@explain_out_of_memory("The model does not fit on the device, even packed.")
def prepare_for_decode(
    model: Any,
    device: torch.device | None,
    *,
    pack: PackMode = "always",
    strict: bool = False,
    batch: int | None = None,
    thresholds: bool = True,
) -> PatchReport:
    """Swap the model's layers in place, move it to `device`, and freeze it.

    Args:
        model: A `transformers` model.
        device: Where the model is to run. None leaves each layer where it is.
        pack: `always` packs every pruned layer. `if_faster` packs only those that gain from it.
            `never` keeps everything dense, ReLU FFNs included. Siblings are fused in any case.
        strict: Whether to refuse a model that has nothing to skip, before changing it.
        batch: The number of prompts to expect.
        thresholds: Whether the model's activation thresholds play a part in choosing formats.
    """
    quantized = []
    if pack != "never" and has_compressed_layers(model):
        quantized = swap_compressed_layers(model)
    plan = make_plan(model, thresholds)
    if strict:
        require_something_to_skip(model, plan)
    if pack != "never":
        lay_out_quantized_layers(model, device, plan.thresholds, batch or 1)
    batch = batch or (_DEFAULT_BATCH_WITH_THRESHOLDS if plan.thresholds else _DEFAULT_BATCH)
    no_packing_reason = _no_packing_reason(model, device, pack)

    # Decide which FFNs become sparse, and the format of every other layer.
    ffns: dict[str, Any] = {}
    ffn_layers: set[str] = set()
    if pack != "never":
        ffns, ffn_layers = _choose_sparse_ffns(model, plan, can_pack=not no_packing_reason)
    names = [name for name in plan.zeros if name not in ffn_layers]
    groups = group_layers(model, plan, names)
    formats: dict[str, WeightFormat | None] = dict.fromkeys(names)
    if not no_packing_reason:
        for group in groups:
            chosen = choose_format(model, plan, group, batch, always_pack=pack == "always")
            formats.update(dict.fromkeys(group, chosen))

    # Swap the linear layers. A single layer that stays dense needs no swap.
    groups = [group for group in groups if len(group) > 1 or formats[group[0]]]
    if groups or quantized:
        # A pre-hook refuses before any weight has been overwritten.
        model.register_load_state_dict_pre_hook(_refuse_new_weights)
    with progress("Packing", len(groups)) as bar:
        for done, group in enumerate(groups):
            bar.update(done)
            _swap_group(model, group, formats[group[0]], device)

    # Swap the FFNs. No controller reads their statistics, so they need not track the padding.
    for ffn in ffns.values():
        ffn.replace(Padding.unknown())
    model.to(device).eval().requires_grad_(False)
    if pack != "never":
        for module in model.modules():
            if isinstance(module, SparseFFN) and not module.silu_share:
                module.prepare_for_decoding()

    swapped = quantized + [name for name in names if formats[name]] + list(ffns)
    skipped = {
        name: _dense_reason(plan, name, no_packing_reason) for name in names if not formats[name]
    }
    skipped |= plan.unsupported
    setattr(model, _DENSE_REASONS, getattr(model, _DENSE_REASONS, {}) | skipped)
    return PatchReport(swapped, skipped, "layers", _summarize(model, len(ffns)))


def require_something_to_skip(model: nn.Module, plan: PackingPlan | None = None) -> None:
    """Raise unless the model has a pruned or packed layer, a ReLU FFN, or a threshold."""
    plan = plan or make_plan(model)
    relu_ffns, _ = _choose_sparse_ffns(model, plan, can_pack=False)
    if (
        any(plan.is_pruned(name) for name in plan.zeros)
        or plan.thresholds
        or relu_ffns
        or any(isinstance(module, PackedLinear | SparseFFN) for module in model.modules())
    ):
        return
    model_name = getattr(model, "name_or_path", "") or type(model).__name__
    if not plan.zeros:
        reasons = " ".join(describe_skipped(plan.unsupported))
        raise UserError(f"No layer of {model_name} can be packed. {reasons}")
    raise UserError(
        f"{model_name} has no 4- or 8-bit layer that can stay packed, and is not pruned: packing "
        f"needs {MIN_PRUNED_ZEROS:.0%} zeros in a layer, and its sparsest has "
        f"{max(plan.zeros.values()):.0%}. Compress it with `sparsetrain prune` or `sparsetrain "
        "quantize`, or run it as it is."
    )


def _no_packing_reason(model: Any, device: torch.device | None, pack: PackMode) -> str | None:
    """Return why no layer at all gets another format, or None if layers may."""
    if pack == "never":
        return "packing is turned off"
    if pack == "if_faster":
        return kernel_unsupported_reason(device or model.device, model.dtype)
    return None


def _choose_sparse_ffns(
    model: nn.Module, plan: PackingPlan, can_pack: bool
) -> tuple[dict[str, Any], set[str]]:
    """Choose the ReLU FFNs that will read only the neurons that fire.

    Returns:
        Those of `find_relu_ffns(model)`, and the names of the linear layers in them.
    """
    layer_names = {layer: name for name, layer in model.named_modules()}
    ffns = {}
    ffn_layers = set()
    for name, ffn in find_relu_ffns(model).items():
        layers = {layer_names[layer] for layer in ffn.linears if layer is not None}
        # Hooks on a module that is more than an FFN, such as a decoder layer, are not the FFN's.
        has_hooks = is_hooked(ffn.module) and ffn.form is not None and ffn.form.is_alone
        if has_hooks or not layers <= plan.zeros.keys():
            continue
        # A `SparseFFN` applies no threshold.
        if any(plan.thresholds.get(layer) for layer in layers):
            continue
        # A gated FFN reads one of its three matrices, which is less than all three packed. Without
        # a gate, a pruned FFN reads about as much either way, so it is packed to save memory.
        is_gated = ffn.linears[0] is not None
        if is_gated or not (can_pack and any(plan.is_pruned(layer) for layer in layers)):
            ffns[name] = ffn
            ffn_layers |= layers
    return ffns, ffn_layers


class _SavesAsConv1D(nn.Module):
    """A mixin that saves the weight as [inputs, outputs], which is how GPT-2's `Conv1D` has it."""

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination[f"{prefix}weight"].T.contiguous()


class PackedConv1D(_SavesAsConv1D, PackedLinear):
    """A `PackedLinear` that replaces a `Conv1D`."""


class ColumnMajorConv1D(_SavesAsConv1D, ColumnMajorLinear):
    """A `ColumnMajorLinear` that replaces a `Conv1D`."""


def _make_linear(
    dense: Tensor, bias: Tensor | None, weight_format: WeightFormat | None, was_conv1d: bool
) -> nn.Module:
    """Return a frozen layer that holds `dense` [outputs, inputs] in the given format."""
    weight = dense if weight_format is None else weight_format.pack(dense)
    if isinstance(weight, PackedWeight):
        return PackedConv1D(weight, bias) if was_conv1d else PackedLinear(weight, bias)

    # A weight that is still one tensor stays an ordinary parameter.
    layer_class = nn.Linear
    if weight_format is not None:
        layer_class = ColumnMajorConv1D if was_conv1d else ColumnMajorLinear
    outputs, inputs = weight.shape
    layer = layer_class(inputs, outputs, bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _swap_group(
    model: nn.Module,
    names: list[str],
    weight_format: WeightFormat | None,
    device: torch.device | None,
) -> None:
    """Replace the named layers by one matmul. Only they are dense on `device` meanwhile."""
    layers: list[Any] = [model.get_submodule(name) for name in names]
    dense = torch.cat([weight_matrix(layer).to(device) for layer in layers])
    bias = None
    if layers[0].bias is not None:
        bias = torch.cat([layer.bias.detach().to(device) for layer in layers])
    linear = _make_linear(dense, bias, weight_format, was_conv1d=isinstance(layers[0], Conv1D))
    if len(names) == 1:
        model.set_submodule(names[0], linear)
        return
    fused = FusedLinear(linear, [layer.out_features for layer in layers])
    for part, name in enumerate(names):
        model.set_submodule(name, FusedLinearPart(fused, part))


def _refuse_new_weights(*_: Any) -> None:
    raise UserError(
        "A packed model takes no new weights. Load them into a stock model, and pack that."
    )


def _dense_reason(plan: PackingPlan, name: str, no_packing_reason: str | None) -> str:
    """Return why a layer that could have been swapped is still dense."""
    if plan.is_pruned(name):
        return no_packing_reason or _NO_GAIN
    if name in plan.thresholds:
        return f"it skips no columns, since {no_packing_reason or _CANNOT_SKIP}"
    return "it is not pruned"


def _summarize(model: nn.Module, ffn_count: int) -> str:
    """Return the report's sentences about the sparse FFNs and the size of the packed weights."""
    sentences = []
    if ffn_count:
        sentences.append(
            f"{ffn_count} of them are whole ReLU FFNs, which read only the neurons that fire."
        )
    weights = [layer.packed for layer in model.modules() if isinstance(layer, PackedLinear)]
    if weights:
        packed_bytes = sum(weight.nbytes for weight in weights)
        dense_bytes = sum(weight.shape.numel() * weight.dtype.itemsize for weight in weights)
        sentences.append(
            f"The packed weights take {packed_bytes / 2**20:,.1f} MiB, "
            f"{packed_bytes / dense_bytes:.0%} of their dense size."
        )
    return " ".join(sentences)


def describe_layers(
    model: nn.Module, tokens: int, thresholded: Collection[str] = ()
) -> dict[str, str]:
    """Return what computes each linear layer and sparse FFN in a decode step, by module name.

    Args:
        model: Any model, prepared or not.
        tokens: The number of tokens in a step, which is the batch size.
        thresholded: The names of the layers whose thresholds are in force.
    """
    dense_reasons = getattr(model, _DENSE_REASONS, {})
    # These are described under the name of their FFN, or under the names of their parts.
    inner_layers = sparse_ffn_layers(model)
    inner_layers |= {module.linear for module in model.modules() if isinstance(module, FusedLinear)}

    descriptions = {}
    for name, module in model.named_modules():
        if module in inner_layers:
            continue
        layer = module.fused.linear if isinstance(module, FusedLinearPart) else module
        if isinstance(layer, ColumnMajorLinear) and (name not in thresholded or is_hooked(layer)):
            descriptions[name] = "dense: its threshold is turned off, or it has hooks"
        elif isinstance(layer, PackedLinear | ColumnMajorLinear | SparseFFN):
            descriptions[name] = layer.describe(tokens)
        elif is_linear_or_experts(layer):
            descriptions[name] = f"dense: {dense_reasons.get(name, 'the model is not packed')}"

    for name, module in model.named_modules():
        if isinstance(module, QuantizedReluFFN) and module.skips_rows(tokens):
            descriptions[f"{name}.up_proj"] += ", only the fired rows"
    return descriptions

"""Which layers are compressed, and which of them `transformers` can load packed once they are quantized."""

import fnmatch
import logging
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from sparsetrain.common.errors import UserError
from sparsetrain.compat import transformers_internals
from sparsetrain.compress.grid import Scheme, fitting_group
from sparsetrain.compress.layers import Layer, find_layers
from sparsetrain.models.streamed import StreamedModel, skeleton

_ROUTERS = {"gate", "router", "shared_expert_gate"}

log = logging.getLogger(__name__)


class Targets(NamedTuple):
    blocks: list[list[Layer]]
    packed: set[Layer]
    """The others are written with their quantized values, at full size."""

    def ignored_modules(self, model: StreamedModel) -> set[str]:
        modules = model.module.named_modules(remove_duplicate=False)
        return {name for name, module in modules if isinstance(module, nn.Linear)} - {
            x.name for x in self.packed
        }


def _obstacle(model: StreamedModel, layer: Layer) -> str | None:
    if len(model.aliases[layer.parameter]) > 1:
        return "their weights are tied to others"
    return (
        "they choose experts"
        if layer.expert is None and set(layer.name.split(".")) & _ROUTERS
        else None
    )


def _loads_packed(model: StreamedModel, layers: Sequence[Layer]) -> bool:
    """Some families are rebuilt when they load quantized, and some reach for a weight that is then not there."""
    trial = skeleton(model.config, model.dtype)
    if any(transformers_internals.is_rebuilt_when_quantized(module) for module in trial.modules()):
        return False
    missing = {trial.get_submodule(layer.name) for layer in layers if layer.expert is None}
    for module in missing:
        del module.weight
    transformers_internals.mark_uninitialized(trial)
    try:
        trial.initialize_weights()
    except AttributeError:
        return False
    return True


def _packable(model: StreamedModel, layers: Sequence[Layer]) -> set[Layer]:
    """compressed-tensors takes no Conv1D, and only experts that are stored one by one."""
    found = [
        x for x in layers if not x.transposed and (x.expert is None or model.is_split(x.parameter))
    ]
    return set(found) if found and _loads_packed(model, found) else set()


def skip_patterns(skip: Sequence[str]) -> list[str]:
    """A string is one pattern."""
    return [skip] if isinstance(skip, str) else list(skip)


def choose_layers(model: StreamedModel, skip: Sequence[str], verb: str) -> list[list[Layer]]:
    """Each block's layers to `verb`. Experts that load as one tensor are taken or left together."""
    blocks = [find_layers(model, block) for block in range(len(model.blocks))]
    everything, skipped = [layer for layers in blocks for layer in layers], set[str]()
    for pattern in skip:
        matched = {
            layer.parameter
            for layer in everything
            if fnmatch.fnmatchcase(f".{layer.name}", f"*.{pattern}")
        }
        if not matched:
            names = ", ".join(layer.name for layer in everything[-2:])
            raise UserError(f"--skip {pattern} matches no layer to {verb}, such as {names}.")
        skipped |= matched
    reasons = {layer: reason for layer in everything if (reason := _obstacle(model, layer))}
    for reason in sorted(set(reasons.values())):
        left = [layer.name for layer in reasons if reasons[layer] == reason]
        log.info("%d layer(s) such as %s stay as they are: %s.", len(left), left[0], reason)
    blocks = [
        [x for x in layers if x.parameter not in skipped and x not in reasons] for layers in blocks
    ]
    if not any(blocks):
        raise UserError(f"{model.name} has no layer left to {verb}.")
    return blocks


def default_group(blocks: list[list[Layer]]) -> int:
    size = (
        fitting_group({layer.inputs for layers in blocks for layer in layers}) or Scheme.group_size
    )
    if size != Scheme.group_size:
        log.info(
            "Groups have %d inputs, since %d does not divide every layer's.",
            size,
            Scheme.group_size,
        )
    return size


def choose_targets(model: StreamedModel, scheme: Scheme, blocks: list[list[Layer]]) -> Targets:
    chosen = [layer for layers in blocks for layer in layers]
    everything = (
        layer for block in range(len(model.blocks)) for layer in find_layers(model, block)
    )
    scheme.check_widths({layer.name: layer.inputs for layer in chosen})
    packed = _packable(model, chosen)
    for layer in everything if packed else ():
        if (
            layer.expert == 0
            and model.is_split(layer.parameter)
            and not (layer in packed and scheme.symmetric)
        ):
            raise UserError(
                f"transformers loads the experts of a quantized model, such as {layer.name}, only if all of them are "
                "quantized symmetrically. Leave out --asymmetric, and any --skip that matches them."
            )
    if unpacked := [layer.name for layer in chosen if layer not in packed]:
        log.warning(
            "Warning: transformers cannot load %d layer(s) such as %s packed. They get their quantized values, "
            "at full size.",
            len(unpacked),
            unpacked[0],
        )
    return Targets(blocks, packed)

"""Swap our blocks into a loaded `transformers` model."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation

from sparsetrain.common.errors import UserError
from sparsetrain.compat import transformers_internals
from sparsetrain.models.activation import name_activation
from sparsetrain.models.blocks import InlineFFN, Layers, PatchedFFN
from sparsetrain.models.padding import Padding
from sparsetrain.nn import FmmLinear, SparseFFN
from sparsetrain.nn.report import PatchReport, explain

# By class, because others have the same children and scale, clamp or normalise between them.
_MLPS = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "ArceeMLP")
_INLINE = "OPTDecoderLayer"
_FAMILIES = "Llama, Mistral, Qwen2, Qwen3, Arcee and OPT"
_SILU = (nn.SiLU, SiLUActivation)
_ALREADY = "it is a sparse block already"


class _Site(NamedTuple):
    """A feed-forward block, and where it is."""

    name: str
    decoder: Any
    layer: Any
    module: Any

    @property
    def inline(self) -> bool:
        return self.module is self.layer

    @property
    def activation(self) -> Any:
        return getattr(self.module, "activation_fn" if self.inline else "act_fn", None)

    @property
    def linears(self) -> Layers:
        if self.inline:
            return None, self.module.fc1, self.module.fc2
        return getattr(self.module, "gate_proj", None), self.module.up_proj, self.module.down_proj

    def replace(self, padding: Padding) -> PatchedFFN:
        for linear in filter(None, self.linears):
            linear.__class__ = nn.Linear  # the block takes the products over from an FmmLinear
        block = (InlineFFN if self.inline else PatchedFFN)(self.linears, padding)
        block.training = self.module.training
        setattr(self.layer, "activation_fn" if self.inline else "mlp", block)
        return block


def _sites(model: nn.Module) -> Iterator[_Site]:
    for path, layer in model.named_modules():
        decoder = ".".join(path.split(".")[:-2])  # above the list of layers
        if hasattr(layer, "fc1") and hasattr(layer, "self_attn"):
            yield _Site(path, model.get_submodule(decoder), layer, layer)
        for name, child in layer.named_children() if path.rpartition(".")[2].isdigit() else ():
            if name in ("mlp", "feed_forward", "block_sparse_moe"):
                yield _Site(f"{path}.{name}", model.get_submodule(decoder), layer, child)


def _obstacle(site: _Site, to_relu: bool) -> str | None:
    """Say why a sparse block would not compute what this one does."""
    kind, activation = type(site.module), site.activation
    if isinstance(activation if site.inline else site.module, SparseFFN):
        return _ALREADY
    if hasattr(site.module, "experts"):
        return "it is a mixture of experts"
    if activation is not None and type(activation) not in (nn.ReLU, *_SILU):
        return f"its activation is {type(activation).__name__}, and only ReLU and SiLU can become sparse"
    if kind.__name__ not in (*_MLPS, _INLINE) or not kind.__module__.startswith("transformers."):
        return f"{kind.__name__} is not a block of {_FAMILIES}"
    if not isinstance(site.decoder, PreTrainedModel) or not hasattr(site.layer, "self_attn"):
        return "it is not inside a stock decoder"
    for linear in filter(None, site.linears):
        if (
            is_parametrized(linear)
            or type(linear) not in (nn.Linear, FmmLinear)
            or not linear.weight.is_floating_point()
        ):
            return f"it holds a {type(linear).__name__}. Merge adapters, or load the model without quantization"
        if transformers_internals.is_offloaded(linear):
            return "its weights are offloaded. Load the model without offloading"
    if type(activation) in _SILU and not to_relu:
        return "its activation is SiLU. Pass to_relu=True to change it to ReLU in training"
    return None


def _swap(decoder: Any, sites: list[_Site], skipped: dict[str, str]) -> None:
    earlier = (module._padding for module in decoder.modules() if isinstance(module, PatchedFFN))
    padding = next(earlier, None) or Padding(decoder, [site.layer.self_attn for site in sites])
    if all(type(site.activation) is nn.ReLU for site in sites):
        name_activation(decoder.config, 0.0)  # the modules may have been made ReLU by hand
    for site in sites:
        if site.name not in skipped:
            silu, block = type(site.activation) in _SILU, site.replace(padding)
            if silu:
                block.start_from_silu(partial(name_activation, decoder.config))


def relu_blocks(model: nn.Module) -> dict[str, _Site]:
    """The blocks, by name, that a sparse one can replace as they are."""
    return {site.name: site for site in _sites(model) if not _obstacle(site, to_relu=False)}


def patch(model: nn.Module, *, to_relu: bool = False) -> PatchReport:
    """Turn the feed-forward blocks of a Hugging Face model into `SparseFFN`s, in place.

    The model keeps its outputs, its parameters and their names. With `to_relu`, SiLU blocks are swapped
    too, and a controller then changes them to ReLU. Nothing changes if this raises.
    """
    sites = list(_sites(model))
    skipped = {site.name: reason for site in sites if (reason := _obstacle(site, to_relu))}
    chosen = [site for site in sites if site.name not in skipped]
    silu = [site for site in chosen if type(site.activation) in _SILU]
    if not chosen and _ALREADY not in skipped.values():
        reasons = " ".join(explain(skipped)) or f"It has none that we know. We patch {_FAMILIES}."
        raise UserError(
            f"No feed-forward block of {type(model).__name__} can be swapped. {reasons}"
        )
    if any(site.decoder in {other.decoder for other in silu} for site in sites if site not in silu):
        reasons = " ".join(explain(skipped)) or "Some are ReLU already."
        raise UserError(
            f"A config names one activation, so to_relu must change every block. {reasons}"
        )
    for decoder in {site.decoder for site in chosen}:
        _swap(decoder, [site for site in sites if site.decoder is decoder], skipped)
    note = (
        "They compute SiLU until a controller has changed them to ReLU, over relu_steps."
        if silu
        else ""
    )
    return PatchReport(
        [site.name for site in chosen], skipped, "feed-forward blocks", note
    ).logged()

"""Replace the FFNs of a loaded `transformers` model with `SparseFFN`s."""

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
from sparsetrain.models.blocks import InlineFFN, PatchedFFN
from sparsetrain.models.padding import Padding
from sparsetrain.nn import FmmLinear
from sparsetrain.nn.report import PatchReport, describe_skipped
from sparsetrain.nn.sparse_ffn import Projections, SparseFFN

# FFNs are recognized by their class, because other classes have the same children but scale, clamp
# or normalize between them. OPT's FFN is part of its decoder layer.
_SUPPORTED_CLASSES = (
    "LlamaMLP",
    "MistralMLP",
    "Qwen2MLP",
    "Qwen3MLP",
    "ArceeMLP",
    "OPTDecoderLayer",
)
_SUPPORTED_FAMILIES = "Llama, Mistral, Qwen2, Qwen3, Arcee and OPT"
# The names that decoder layers give their FFN, in supported and unsupported families.
_FFN_ATTRIBUTES = ("mlp", "feed_forward", "block_sparse_moe")
_SILU_CLASSES = (nn.SiLU, SiLUActivation)
_ALREADY_PATCHED = "it is a SparseFFN already"


class FfnSite(NamedTuple):
    """One of a model's FFNs, and its place in the model.

    Attributes:
        name: The name of `module` in the model.
        decoder: The module that holds the list of decoder layers.
        layer: The decoder layer.
        module: The FFN's module, or the decoder layer itself if the FFN is inline.
    """

    name: str
    decoder: Any
    layer: Any
    module: Any

    @property
    def inline(self) -> bool:
        """Whether the FFN has no module of its own, as in OPT."""
        return self.module is self.layer

    @property
    def activation(self) -> Any:
        """The activation module, or None if there is none under the usual name."""
        if self.inline:
            return getattr(self.module, "activation_fn", None)
        return getattr(self.module, "act_fn", None)

    @property
    def uses_silu(self) -> bool:
        return type(self.activation) in _SILU_CLASSES

    @property
    def linears(self) -> Projections:
        """The gate, up and down projections."""
        if self.inline:
            return None, self.module.fc1, self.module.fc2
        return getattr(self.module, "gate_proj", None), self.module.up_proj, self.module.down_proj

    def replace(self, padding: Padding) -> PatchedFFN:
        """Put a sparse FFN with the same projections in this FFN's place, and return it."""
        for linear in self.linears:
            if linear is not None:
                # The sparse FFN does its own GEMMs, and would refuse an FmmLinear.
                linear.__class__ = nn.Linear
        ffn: PatchedFFN
        if self.inline:
            ffn = InlineFFN(self.linears, padding)
            self.layer.activation_fn = ffn
        else:
            ffn = PatchedFFN(self.linears, padding)
            self.layer.mlp = ffn
        ffn.training = self.module.training
        return ffn


def patch(model: nn.Module, *, to_relu: bool = False) -> PatchReport:
    """Turn the FFNs of a Hugging Face model into `SparseFFN`s, in place.

    The model keeps its outputs, its parameter objects and their names. The new FFNs start on the
    dense path, and leave the padding of a 2-D `attention_mask` out of the L1 term and the
    statistics. FFNs with another activation than ReLU or SiLU, with experts, with an adapter, or
    with quantized or offloaded weights are skipped. Patching twice changes nothing.

    Args:
        model: A Llama, Mistral, Qwen2, Qwen3, Arcee or OPT model, or a module that contains one.
        to_relu: Whether to swap FFNs that use SiLU too. They go on computing SiLU until a
            controller has changed them to ReLU, over `relu_steps`.

    Returns:
        A report, which is also logged, with the names of the `swapped` FFNs and the reason for each
        `skipped` one.

    Raises:
        UserError: If no FFN can be swapped, or if `to_relu` would change only some of a decoder's
            FFNs. The model is then unchanged.
    """
    sites = list(_find_ffns(model))
    swappable = []
    skipped = {}
    for site in sites:
        if reason := _unsupported_reason(site, to_relu):
            skipped[site.name] = reason
        else:
            swappable.append(site)
    skip_reasons = " ".join(describe_skipped(skipped))

    if not swappable and _ALREADY_PATCHED not in skipped.values():
        details = skip_reasons or f"It has none that we know. We patch {_SUPPORTED_FAMILIES}."
        raise UserError(f"No FFN of {type(model).__name__} can be swapped. {details}")

    silu_sites = [site for site in swappable if site.uses_silu]
    changing_decoders = {site.decoder for site in silu_sites}
    if any(site.decoder in changing_decoders and site not in silu_sites for site in sites):
        details = skip_reasons or "Some are ReLU already."
        raise UserError(
            f"A config names one activation, so to_relu must change every FFN. {details}"
        )

    for decoder in {site.decoder for site in swappable}:
        _patch_decoder(decoder, [site for site in sites if site.decoder is decoder], skipped)

    note = ""
    if silu_sites:
        note = "They compute SiLU until a controller has changed them to ReLU, over relu_steps."
    return PatchReport([site.name for site in swappable], skipped, "FFNs", note).log()


def find_relu_ffns(model: nn.Module) -> dict[str, FfnSite]:
    """Return, by name, the FFNs that a `SparseFFN` can replace without changing the activation."""
    sites = _find_ffns(model)
    return {site.name: site for site in sites if not _unsupported_reason(site, to_relu=False)}


def _find_ffns(model: nn.Module) -> Iterator[FfnSite]:
    """Yield everything in `model` that looks like an FFN, whether or not it can be swapped."""
    for name, module in model.named_modules():
        # A decoder layer's name has the form DECODER.layers.INDEX.
        name_parts = name.split(".")
        decoder_name = ".".join(name_parts[:-2])
        if hasattr(module, "fc1") and hasattr(module, "self_attn"):
            decoder = model.get_submodule(decoder_name)
            yield FfnSite(name, decoder, layer=module, module=module)
        if not name_parts[-1].isdigit():
            continue
        for child_name, child in module.named_children():
            if child_name in _FFN_ATTRIBUTES:
                decoder = model.get_submodule(decoder_name)
                yield FfnSite(f"{name}.{child_name}", decoder, layer=module, module=child)


def _unsupported_reason(site: FfnSite, to_relu: bool) -> str | None:
    """Return why a `SparseFFN` cannot replace this FFN, or None if it can."""
    activation = site.activation
    if isinstance(activation if site.inline else site.module, SparseFFN):
        return _ALREADY_PATCHED
    if hasattr(site.module, "experts"):
        return "it is a mixture of experts"
    if activation is not None and type(activation) not in (nn.ReLU, *_SILU_CLASSES):
        return (
            f"its activation is {type(activation).__name__}, "
            "and only ReLU and SiLU can become sparse"
        )

    ffn_class = type(site.module)
    is_stock_class = ffn_class.__module__.startswith("transformers.")
    if ffn_class.__name__ not in _SUPPORTED_CLASSES or not is_stock_class:
        return f"{ffn_class.__name__} is not among the FFNs of {_SUPPORTED_FAMILIES}"
    if not isinstance(site.decoder, PreTrainedModel) or not hasattr(site.layer, "self_attn"):
        return "it is not inside a stock decoder"

    for linear in site.linears:
        if linear is None:
            continue
        is_plain = type(linear) in (nn.Linear, FmmLinear) and not is_parametrized(linear)
        if not is_plain or not linear.weight.is_floating_point():
            return (
                f"it holds a {type(linear).__name__}. "
                "Merge adapters, or load the model without quantization"
            )
        if transformers_internals.is_offloaded(linear):
            return "its weights are offloaded. Load the model without offloading"

    if site.uses_silu and not to_relu:
        return "its activation is SiLU. Pass to_relu=True to change it to ReLU in training"
    return None


def _patch_decoder(decoder: Any, sites: list[FfnSite], skipped: dict[str, str]) -> None:
    """Swap the FFNs of one decoder. `sites` are all its FFNs, including those in `skipped`."""
    patched_earlier = [module for module in decoder.modules() if isinstance(module, PatchedFFN)]
    if patched_earlier:
        padding = patched_earlier[0]._padding  # Its hooks are already on the decoder.
    else:
        padding = Padding(decoder, [site.layer.self_attn for site in sites])

    # The user may have swapped the activation modules for ReLU without updating the config.
    if all(type(site.activation) is nn.ReLU for site in sites):
        name_activation(decoder.config, silu_share=0.0)

    for site in sites:
        if site.name in skipped:
            continue
        uses_silu = site.uses_silu  # Replacing an inline FFN removes its activation module.
        ffn = site.replace(padding)
        if uses_silu:
            ffn.start_from_silu(on_change=partial(name_activation, decoder.config))

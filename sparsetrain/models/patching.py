"""Replace the FFNs of a model with `SparseFFN`s.

A `transformers` model gets more than other modules do: its FFNs learn of its padding, and its
config goes on naming the activation that it computes.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN

from sparsetrain.common.errors import UserError
from sparsetrain.compat import torch_internals
from sparsetrain.models.activation import (
    ACTIVATION_NAMES,
    activation_keys,
    canonical_activation,
    config_activation,
    name_activation,
    set_activation,
)
from sparsetrain.models.blocks import PatchedFFN
from sparsetrain.models.ffn_sites import ALREADY_PATCHED, FfnSite, find_ffns, is_stock
from sparsetrain.models.padding import Padding
from sparsetrain.nn.adapters import is_adapter
from sparsetrain.nn.report import PatchReport, describe_skipped
from sparsetrain.nn.sparse_ffn import find_sparse_ffns
from sparsetrain.ops.ffn.dense import SMOOTH_ACTIVATIONS

_ATTENTION_ATTRIBUTES = ("self_attn", "attn", "attention", "self_attention")


def patch(
    model: nn.Module, *, to_relu: bool = False, names: Mapping[str, str] | None = None
) -> PatchReport:
    """Turn the FFNs of a model into `SparseFFN`s, in place.

    An FFN is two or three Linear or `Conv1D` layers of one module, around ReLU, squared ReLU, SiLU
    or GELU. It is found by what the module computes on a small input, whatever its layers are
    called. The model keeps its outputs, its parameter objects and their names.

    The new FFNs start on the dense path. In a `transformers` model, they leave the padding of a 2-D
    `attention_mask` out of the L1 term and the statistics. FFNs with another activation, with
    experts, with dropout on their hidden values, with an adapter that is not from `peft`, or with
    quantized or offloaded weights are skipped. Heads around a stock model are left alone. Patching
    twice changes nothing.

    Args:
        model: Any module.
        to_relu: Whether to swap FFNs that use SiLU or GELU too. They go on computing it until a
            controller has changed them to ReLU, over `relu_steps`.
        names: For FFNs that are not found, the attributes that hold their `"up"`, `"activation"`,
            `"down"` and, if there is one, `"gate"`. They may have dots. Every module that has them
            all is taken on trust to compute down(activation(gate(x)) * up(x)), and no other is
            searched.

    Returns:
        A report, which is also logged, with the names of the `swapped` FFNs and the reason for each
        `skipped` one.

    Raises:
        UserError: If no FFN can be swapped, or if `to_relu` would change only some of the FFNs that
            share a `transformers` config. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"patch takes an nn.Module, not a {type(model).__name__}.")
    sites = _find_sites(model, to_relu, names)
    heads = _heads(sites) if names is None else []
    sites = [site for site in sites if site not in heads]
    swappable = [site for site in sites if site.reason is None]
    skipped = {_label(site): site.reason for site in sites if site.reason is not None}
    skip_reasons = " ".join(describe_skipped(skipped))

    if not swappable and ALREADY_PATCHED not in skipped.values():
        if not skipped and names is not None:
            skip_reasons = f"None of its modules has all of {', '.join(names.values())}."
        elif not skipped:
            skip_reasons = (
                "None of its modules has just two or three Linear layers around an activation. "
                "If its FFNs are part of larger modules, give their layers as names={'up': ..., "
                "'activation': ..., 'down': ...}."
            )
        raise UserError(f"No FFN of {type(model).__name__} can be swapped. {skip_reasons}")

    changing = [site for site in swappable if site.activation in SMOOTH_ACTIVATIONS]
    named_by_config = [site for site in changing if _config_names_activation(site)]
    changing_configs = {id(_decoder(site).config) for site in named_by_config}
    for site in sites:
        decoder = _decoder(site)
        if decoder and id(decoder.config) in changing_configs and site not in changing:
            details = skip_reasons or "Some are ReLU already."
            raise UserError(
                f"A config names one activation, so to_relu must change every FFN. {details}"
            )

    _warn_of_hooks(swappable)
    for decoder, decoder_sites in _by_decoder(sites).items():
        if any(site.reason is None for site in decoder_sites):
            _patch_decoder(decoder, decoder_sites)

    note = ""
    if changing:
        model.register_state_dict_pre_hook(warn_if_adapters_lose_relu)
        old = " or ".join(sorted({ACTIVATION_NAMES[str(site.activation)] for site in changing}))
        note = f"They compute {old} until a controller has changed them to ReLU, over relu_steps."
    if len(named_by_config) < len(changing):
        note += " Code that loads their weights afterwards has to compute ReLU too."
    if left := [_label(site) for site in heads if site.reason is None]:
        note += f" Outside the transformers model, {left[0]} is an FFN too. Patch it by itself."
    note = note.strip()
    return PatchReport([_label(site) for site in swappable], skipped, "FFNs", note).log()


def find_relu_ffns(model: nn.Module) -> dict[str, FfnSite]:
    """Return, by name, the FFNs that a `SparseFFN` can replace as they are, and decode with."""
    sites = _find_sites(model, to_relu=False, names=None)
    return {
        site.name: site
        for site in sites
        if site.reason is None and not any(map(is_adapter, site.linears))
    }


def warn_if_adapters_lose_relu(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Warn when a model that `to_relu` has changed is saved with adapters.

    `peft` saves only the adapters, and loads them onto the base model with its old activation.
    This is a state dict hook, to which pickles of patched models refer by name.
    """
    ffns = find_sparse_ffns(model)
    if any(ffn.silu_share < 1 for ffn in ffns) and any(map(is_adapter, model.modules())):
        config = getattr(model, "config", None)
        keys = activation_keys(config) if isinstance(config, PreTrainedConfig) else []
        how = f", as from_pretrained(..., {keys[0]}='relu') does" if keys else ""
        warnings.warn(
            "These adapters were trained while patch(to_relu=True) changed the FFNs to ReLU, and a "
            f"saved adapter does not record that. Give the base model ReLU before you load it{how}"
            ". Or save merge_and_unload(), which is the whole model.",
            stacklevel=1,
        )


def _heads(sites: list[FfnSite]) -> list[FfnSite]:
    """Return the FFNs that a user has added around a stock model that can be patched.

    A value head or a projector has the form of an FFN, but is not meant to become sparse.
    """
    stock = [site for site in sites if _decoder(site) and is_stock(_decoder_layer(site))]
    if not any(site.reason in (None, ALREADY_PATCHED) for site in stock):
        return []
    decoders = set(map(_decoder, stock))
    return [site for site in sites if _decoder(site) not in decoders or not _decoder_layer(site)]


def _warn_of_hooks(sites: list[FfnSite]) -> None:
    """Warn if an FFN's layers or its activation have forward hooks, which will no longer run."""
    for site in sites:
        if any(map(torch_internals.has_forward_hooks, site.uncalled_modules)):
            warnings.warn(
                f"The forward hooks inside {_label(site)} will no longer run, because a SparseFFN "
                "calls neither its layers nor its activation. Put them on the FFN as a whole.",
                stacklevel=3,
            )
            return


def _label(site: FfnSite) -> str:
    return site.name or type(site.module).__name__


def _decoder(site: FfnSite) -> Any:
    """Return the innermost `transformers` model around an FFN, or None if there is none."""
    models = [module for _, module in site.ancestors() if isinstance(module, PreTrainedModel)]
    return models[-1] if models else None


def _decoder_layer(site: FfnSite) -> nn.Module | None:
    """Return the numbered layer of its `transformers` model that an FFN belongs to."""
    ancestors = site.ancestors()
    start = [module for _, module in ancestors].index(_decoder(site)) + 1
    return next((module for name, module in ancestors[start:] if name.isdigit()), None)


def _by_decoder(sites: list[FfnSite]) -> dict[Any, list[FfnSite]]:
    groups = defaultdict(list)
    for site in sites:
        groups[_decoder(site)].append(site)
    return groups


def _find_sites(model: nn.Module, to_relu: bool, names: Mapping[str, str] | None) -> list[FfnSite]:
    """Return the model's FFNs, each with the reason, if any, why it is not to be swapped."""
    # The heads and projectors of a stock model can have the form of an FFN too.
    sites = [
        site
        for site in find_ffns(model, names)
        if not is_stock(_decoder(site)) or _decoder_layer(site) is not None
    ]
    for decoder, decoder_sites in _by_decoder(sites).items():
        is_shared = to_relu and decoder and _activation_is_used_elsewhere(decoder, decoder_sites)
        for site in decoder_sites:
            if site.reason is not None:
                continue
            if not _is_in_text_model(site):
                site.reason = "it is outside the text model. Patch that part of the model by itself"
            elif site.activation in SMOOTH_ACTIVATIONS:
                site.reason = _cannot_change_reason(site, to_relu, bool(is_shared))
    return sites


def _is_in_text_model(site: FfnSite) -> bool:
    """Return False for an FFN in the vision or audio part of a multimodal model."""
    configs = [m.config for _, m in site.ancestors() if isinstance(m, PreTrainedModel)]
    if not configs or configs[0].get_text_config() is configs[0]:
        return True
    return type(configs[-1]) is type(configs[0].get_text_config())


def _cannot_change_reason(site: FfnSite, to_relu: bool, is_shared: bool) -> str | None:
    """Return why an FFN with SiLU or GELU cannot change to ReLU, or None if it can."""
    old = ACTIVATION_NAMES[str(site.activation)]
    if not to_relu:
        return f"its activation is {old}. Pass to_relu=True to change it to ReLU in training"
    if is_stock(_decoder(site)) and not _config_names_activation(site):
        return f"its config cannot name another activation, so once saved it would load as {old}"
    if is_shared:
        return "other layers take their activation from the same config key, and would change too"
    return None


def _config_names_activation(site: FfnSite) -> bool:
    """Return whether a `transformers` config chooses this FFN's activation."""
    decoder = _decoder(site)
    if decoder is None or not activation_keys(decoder.config):
        return False
    # An FFN that calls a function such as F.silu ignores the config.
    assert site.form is not None
    return site.form.activation_attribute is not None or any(
        type(child) is _activation_class(decoder) for child in site.module.children()
    )


def _activation_class(decoder: Any) -> type | None:
    name = config_activation(decoder.config)
    return type(ACT2FN[name]) if name in ACT2FN else None


def _activation_is_used_elsewhere(decoder: Any, sites: list[FfnSite]) -> bool:
    """Return whether another module, such as a Mamba mixer, has the config's activation."""
    name = config_activation(decoder.config)
    activation_class = _activation_class(decoder)
    in_ffns = {module for site in sites for module in site.module.modules()}
    return name is not None and any(
        type(module) is activation_class
        or any(isinstance(value, str) and value == name for value in vars(module).values())
        for module in decoder.modules()
        if module not in in_ffns
    )


def _padding_of(decoder: Any, sites: list[FfnSite]) -> Padding:
    """Return the source of the padding mask for the FFNs of a `transformers` model, or of none."""
    if decoder is None:
        return Padding.unknown()
    for module in decoder.modules():
        if isinstance(module, PatchedFFN):
            return module._padding  # Its hooks are already on the decoder.
    attentions = []
    for layer in dict.fromkeys(map(_decoder_layer, sites)):
        children = dict(layer.named_children()) if layer else {}
        names = [name for name in _ATTENTION_ATTRIBUTES if name in children]
        if not names or not is_stock(layer):
            return Padding(decoder, [])
        attentions.append(children[names[0]])
    return Padding(decoder, attentions)


def _patch_decoder(decoder: Any, sites: list[FfnSite]) -> None:
    """Swap a decoder's FFNs, except the skipped ones. `decoder` is None outside `transformers`."""
    padding = _padding_of(decoder, sites)
    swappable = [site for site in sites if site.reason is None]
    follows_config = all(map(_config_names_activation, swappable))

    # The user may have swapped the activation modules without updating the config.
    activation, *others = {site.activation for site in sites}
    if (
        follows_config
        and not others
        and activation != canonical_activation(config_activation(decoder.config))
        and not _activation_is_used_elsewhere(decoder, sites)
    ):
        set_activation(decoder.config, str(activation))

    on_change = None
    if follows_config:
        old = str(config_activation(decoder.config))
        on_change = partial(name_activation, decoder.config, old=old)
    for site in swappable:
        if site.activation in SMOOTH_ACTIVATIONS:
            _turn_off_fused_inference(site)
        ffn = site.replace(padding)
        if site.activation in SMOOTH_ACTIVATIONS:
            ffn._start_from(str(site.activation), on_change)


def _turn_off_fused_inference(site: FfnSite) -> None:
    """Keep torch's own encoder from its fused kernel, which would go on computing GELU."""
    for _, module in site.ancestors():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False

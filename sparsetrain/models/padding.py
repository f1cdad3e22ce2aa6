"""Bring a decoder's attention mask to its blocks, which `transformers` calls with hidden states alone."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_KEYWORD = "sparsetrain_padding"

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class Padding:
    """The mask of the pass that is running. Its hooks are bound methods, so a copy of the model gets its own.

    The mask also travels down as a keyword, which activation checkpointing keeps. So a layer that is
    recomputed after a later pass finds its own mask again.
    """

    def __init__(self, decoder: nn.Module, attentions: Iterable[nn.Module]) -> None:
        self._mask: Tensor | None = None
        decoder.register_forward_pre_hook(self._enter_decoder, with_kwargs=True)
        for attention in attentions:
            attention.register_forward_pre_hook(self._enter_attention, with_kwargs=True)

    def _enter_decoder(
        self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call:
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        inputs = args[0] if args else kwargs.get("input_ids")
        if inputs is None:
            inputs = kwargs.get(
                "inputs_embeds", next((x for x in args[2:] if _is_embedded(x)), None)
            )
        self._mask = None
        if isinstance(mask, Tensor) and mask.dim() == 2 and inputs is not None:
            self._mask = (
                mask[:, -inputs.shape[1] :] != 0
            )  # the mask also covers what a KV cache holds
        return args, {**kwargs, _KEYWORD: self._mask}

    def _enter_attention(
        self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call:
        mask = kwargs.get(_KEYWORD)
        if (
            mask is not self._mask
        ):  # compiled checkpointing forbids setting attributes, and never needs to
            self._mask = mask
        return args, {name: value for name, value in kwargs.items() if name != _KEYWORD}

    def mask_for(self, x: Tensor) -> Tensor | None:
        """None also for a block that is called by itself, on other tokens."""
        if self._mask is None or self._mask.numel() * x.shape[-1] != x.numel():
            return None
        return self._mask.reshape(x.shape[:-1]).to(x.device)


def _is_embedded(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.dim() == 3

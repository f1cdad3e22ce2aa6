"""Pass a decoder's attention mask to its FFNs, which `transformers` calls without it.

Pickles of patched models refer to `Padding`, its attribute and its two hooks by name, so they must
keep their names and stay in this module.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_MASK_KEYWORD = "sparsetrain_padding"

_ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]


class Padding:
    """Tracks which tokens of the running forward pass are padding.

    A hook on the decoder records the mask, and also sends it down the call as an extra keyword
    argument. A hook on each attention module takes that argument out and records it again.
    Activation checkpointing saves keyword arguments, so a decoder layer that is recomputed after a
    later forward pass still finds its own mask.

    The hooks are bound methods, so a deep copy of the model gets a `Padding` of its own.

    Args:
        decoder: The module that holds the decoder layers and is called with `attention_mask`.
        attentions: The attention module of each decoder layer.
    """

    def __init__(self, decoder: nn.Module, attentions: Iterable[nn.Module]) -> None:
        self._mask: Tensor | None = None  # [batch, seq_len], and False for padding
        decoder.register_forward_pre_hook(self._enter_decoder, with_kwargs=True)
        for attention in attentions:
            attention.register_forward_pre_hook(self._enter_attention, with_kwargs=True)

    def mask_for(self, x: Tensor) -> Tensor | None:
        """Return the mask [...] for an FFN's input `x` [..., hidden_size].

        The result is None if the forward pass has no mask, or if `x` has another number of tokens,
        as when the FFN is called on its own.
        """
        if self._mask is None or self._mask.numel() * x.shape[-1] != x.numel():
            return None
        return self._mask.reshape(x.shape[:-1]).to(x.device)

    def _enter_decoder(
        self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _ArgsAndKwargs:
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        inputs = _find_decoder_inputs(args, kwargs)
        self._mask = None
        if isinstance(mask, Tensor) and mask.dim() == 2 and inputs is not None:
            # The attention mask also covers the tokens in the KV cache, which come first.
            new_tokens = inputs.shape[1]
            self._mask = mask[:, -new_tokens:] != 0
        return args, {**kwargs, _MASK_KEYWORD: self._mask}

    def _enter_attention(
        self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _ArgsAndKwargs:
        mask = kwargs.get(_MASK_KEYWORD)
        # Compiled activation checkpointing forbids setting attributes. The mask never differs
        # there, so this test avoids the assignment.
        if mask is not self._mask:
            self._mask = mask
        return args, {name: value for name, value in kwargs.items() if name != _MASK_KEYWORD}


def _find_decoder_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the `input_ids` of a call to the decoder, or else its `inputs_embeds`."""
    input_ids = args[0] if args else kwargs.get("input_ids")
    if input_ids is not None:
        return input_ids
    if "inputs_embeds" in kwargs:
        return kwargs["inputs_embeds"]
    # The position of `inputs_embeds` [batch, seq_len, hidden_size] differs between model families.
    for argument in args[2:]:
        if isinstance(argument, Tensor) and argument.dim() == 3:
            return argument
    return None

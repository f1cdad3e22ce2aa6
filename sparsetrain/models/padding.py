"""Pass a decoder's attention mask to its FFNs, which `transformers` calls without it.

Pickles of patched models refer to `Padding`, its attribute and its two hooks by name, so they must
keep their names and stay in this module.
"""

import inspect
import threading
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

_MASK_KEYWORD = "sparsetrain_padding"

_ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]


class Padding:
    """Tracks which tokens of the running forward pass are padding.

    A hook on the decoder records the mask, and also sends it down the call as an extra keyword
    argument. A hook on each attention module takes that argument out and records it again.
    Activation checkpointing saves keyword arguments, so a decoder layer that is recomputed after a
    later forward pass still finds its own mask.

    Each thread has a mask of its own. Compiled code, and a thread that has recorded none, such as
    autograd's, use the latest mask of any thread.

    The hooks are bound methods, so a deep copy of the model gets a `Padding` of its own.

    Args:
        decoder: The module that holds the decoder layers and is called with `attention_mask`.
        attentions: The attention module of each decoder layer. If there are none, no keyword is
            sent, and a recomputed layer finds the mask of the latest forward pass.
    """

    # These defaults serve pickles that have no such attributes.
    _sends_keyword = True
    _mask_position: int | None = 1
    _recorded_by_compiler = False

    def __init__(self, decoder: nn.Module, attentions: Sequence[nn.Module]) -> None:
        self._mask: Tensor | None = None  # [batch, seq_len], and False for padding
        self._thread = threading.local()
        parameters = inspect.signature(decoder.forward).parameters
        takes_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._sends_keyword = takes_keywords and bool(attentions)
        names = list(parameters)
        self._mask_position = names.index("attention_mask") if "attention_mask" in names else None
        decoder.register_forward_pre_hook(self._enter_decoder, with_kwargs=True)
        for attention in attentions:
            attention.register_forward_pre_hook(self._enter_attention, with_kwargs=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread=threading.local())

    @classmethod
    def unknown(cls) -> Self:
        """Return a `Padding` that belongs to no decoder, and so never has a mask."""
        return cls(nn.Module(), [])

    def mask_for(self, x: Tensor) -> Tensor | None:
        """Return the mask [...] for an FFN's input `x` [..., hidden_size].

        The result is None if the forward pass has no mask, or if `x` has another number of tokens,
        as when the FFN is called on its own.
        """
        mask = self._current_mask()
        if mask is None or mask.numel() * x.shape[-1] != x.numel():
            return None
        return mask.reshape(x.shape[:-1]).to(x.device)

    def _current_mask(self) -> Tensor | None:
        if torch.compiler.is_compiling() or self._recorded_by_compiler:
            return self._mask
        return getattr(self._thread, "mask", self._mask)

    def _record(self, mask: Tensor | None) -> None:
        self._mask = mask
        self._recorded_by_compiler = torch.compiler.is_compiling()
        if not torch.compiler.is_compiling():
            self._thread.mask = mask

    def _enter_decoder(
        self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _ArgsAndKwargs:
        mask = kwargs.get("attention_mask")
        if self._mask_position is not None and len(args) > self._mask_position:
            mask = args[self._mask_position]
        inputs = _find_decoder_inputs(args, kwargs)
        unpadded = None
        if isinstance(mask, Tensor) and mask.dim() == 2 and inputs is not None:
            # The attention mask also covers the tokens in the KV cache, which come first.
            new_tokens = inputs.shape[1]
            unpadded = mask[:, -new_tokens:] != 0
        self._record(unpadded)
        return args, ({**kwargs, _MASK_KEYWORD: unpadded} if self._sends_keyword else kwargs)

    def _enter_attention(
        self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _ArgsAndKwargs:
        current = self._current_mask()
        mask = kwargs.get(_MASK_KEYWORD, current)  # Some families drop unknown keywords.
        # Compiled activation checkpointing forbids setting attributes. The mask never differs
        # there, so this test avoids the assignment.
        if mask is not current:
            self._record(mask)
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

"""Attention that stays within each document of a packed row, for `data.mask_documents`.

The row's `position_ids` say where its documents start. On a GPU, training runs FlexAttention, which
skips the tiles outside every document. Everything else runs SDPA under a dense mask: FlexAttention
has no backward on a CPU, and validation is not worth compiling it again.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.models.build import head_size

_NAME = "sparsetrain_documents"
_MIN_FLEX_HEAD_SIZE = 16


@functools.cache
def _compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=False)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Take [batch, heads, length, head size], and return [batch, length, heads, head size]."""
    if not isinstance(mask, BlockMask):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    attend = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
    # Under autocast, RoPE leaves the queries and the keys in fp32.
    output: Any = attend(
        query.to(value.dtype),
        key.to(value.dtype),
        value,
        block_mask=mask,
        scale=options.get("scaling"),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)


def check_document_attention(config: PreTrainedConfig, seq_len: int) -> None:
    """Refuse a model that caps its attention scores, or whose window would need a second mask."""
    if getattr(config, "attn_logit_softcapping", None):
        raise UserError("data.mask_documents cannot cap attention scores, as this model does.")
    window = getattr(config, "sliding_window", None)
    if window and window < seq_len:
        raise UserError(
            f"data.mask_documents needs data.seq_len to be at most the model's sliding window of "
            f"{window:,} tokens, not {seq_len:,}."
        )


class DocumentMasks:
    """Switches `model` to attention within documents, and builds the mask for each of its batches.

    Args:
        model: A model from `build_model`.
        device: The device that it trains on.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        model.set_attn_implementation(_NAME)
        self._model = model
        self._uses_flex = device.type == "cuda"
        config = model.config
        has_dropout = any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
        has_small_heads = head_size(config) < _MIN_FLEX_HEAD_SIZE
        # GPT-2's forward takes a mask only as a tensor.
        is_unfit = has_dropout or has_small_heads or config.model_type == "gpt2"
        if self._uses_flex and is_unfit:
            self._uses_flex = False
            warnings.warn(
                f"FlexAttention takes no dropout, no heads under {_MIN_FLEX_HEAD_SIZE} and no "
                "GPT-2, so data.mask_documents uses a dense mask.",
                FallbackWarning,
                stacklevel=2,
            )

    def inputs(self, position_ids: Tensor) -> dict[str, Any]:
        """Return the model's arguments for `position_ids` [batch, length], with no host sync."""
        batch, length = position_ids.shape
        device = position_ids.device
        columns = torch.arange(length, device=device, dtype=torch.int32)
        starts = columns - position_ids.int()  # the column at which each token's document starts

        def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (key >= starts[row, query])

        if self._uses_flex and self._model.training:
            mask = _compiled(create_block_mask)(is_visible, batch, None, length, length, device)
        else:
            mask = (columns <= columns[:, None]) & (columns >= starts[:, None, :, None])
        return {"position_ids": position_ids, "attention_mask": mask}

"""The attention of a decoding step, as `transformers` calls it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sparsetrain.common import devices
from sparsetrain.ops.operators import operator

ONE_QUERY = "sparsetrain_one_query"

_WIDEST, _LARGEST_GROUP = 256, 64


@operator(
    "attend_one_query",
    lambda query, keys, values, mask, scale: query.new_empty(query[:, :, 0].shape),
)
def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    from sparsetrain.kernels.decode.attend import attend

    with devices.device_guard(query.device):
        return attend(
            query.contiguous(), keys.contiguous(), values.contiguous(), mask.contiguous(), scale
        )


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return devices.kernel_unsupported_reason(device, dtype) is None


def one_query_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """SDPA, whose own kernels tile 64 queries or more once there is a mask, and read all of the cache."""
    (batch, heads, queries, width), (_, shared, length, _) = query.shape, key.shape
    if (
        attention_mask is None
        or (attention_mask.dtype, attention_mask.shape) != (torch.bool, (batch, 1, 1, length))
        or (queries, key.shape, key.dtype, value.dtype)
        != (1, value.shape, query.dtype, query.dtype)
        or width > _WIDEST
        or heads > shared * _LARGEST_GROUP
        or options.get("position_bias") is not None
        or options.get("softcap") is not None
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = width**-0.5 if options.get("scaling") is None else float(options["scaling"])
    return _attend(query, key, value, attention_mask[:, 0, 0], scale)[:, None], None


AttentionInterface.register(ONE_QUERY, one_query_attention)
AttentionMaskInterface.register(ONE_QUERY, sdpa_mask)

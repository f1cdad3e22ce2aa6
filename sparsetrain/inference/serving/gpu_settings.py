"""What the server chooses on a GPU: CUDA graphs, and the size of the KV cache."""

import warnings
from typing import Any

import torch

from sparsetrain.common.arithmetic import round_up
from sparsetrain.common.cuda_graphs import forbid_host_sync
from sparsetrain.common.devices import is_out_of_memory
from sparsetrain.common.errors import FallbackWarning, UserError, first_line
from sparsetrain.inference.decoder import without_cudnn_attention
from sparsetrain.inference.evaluate import context_length
from sparsetrain.inference.serving.engine import MAX_STEP_TOKENS, PAGE_TOKENS
from sparsetrain.models.build import attention_widths

# A step's attention mask has a column for each token of the cache. This keeps it under 2³¹ entries.
_MAX_DEFAULT_CACHE_TOKENS = 2**30 // MAX_STEP_TOKENS


def choose_cuda_graphs(model: Any, batch: int, requested: bool | None) -> bool:
    """Return whether to replay the decode steps. None asks for that if the model allows it."""
    if requested is False:
        return False
    reason = _capture_unsupported_reason(model, batch)
    if reason and requested:
        raise UserError(f"--cuda-graphs cannot capture {type(model).__name__}: {reason}.")
    if reason:
        message = f"Decode steps run without a CUDA graph: {reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return not reason


@torch.no_grad()
def _capture_unsupported_reason(model: Any, batch: int) -> str | None:
    """Look for a host sync in the smallest and the largest step. It would break a capture."""
    for tokens in sorted({1, batch}):
        ids = torch.zeros(1, tokens, dtype=torch.long, device=model.device)
        mask = torch.zeros(1, 1, tokens, tokens, dtype=model.dtype, device=model.device)
        inputs = {"input_ids": ids, "position_ids": ids, "attention_mask": mask, "use_cache": False}
        with without_cudnn_attention():
            model(**inputs)  # A first call may synchronize, as it loads the kernels.
            try:
                with forbid_host_sync():
                    model(**inputs)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                return first_line(error).rstrip(".")
    return None


def default_cache_tokens(model: Any, batch: int, free_bytes: int) -> int | None:
    """Return room for twice `batch` whole contexts, or None if that takes half of the free memory.

    With None, `transformers` measures a step, and gives the cache most of what is left.
    """
    config = model.config.get_text_config()
    context = context_length(config) or _MAX_DEFAULT_CACHE_TOKENS
    tokens = min(2 * batch * round_up(context, PAGE_TOKENS), _MAX_DEFAULT_CACHE_TOKENS)
    tokens = max(tokens, 2 * MAX_STEP_TOKENS)  # The warm-up runs a whole step.

    queries, keys = attention_widths(config)
    # Besides the cache, a step holds the mask, and one layer's keys and values for every head.
    values = 2 * (config.num_hidden_layers * keys + queries) + MAX_STEP_TOKENS
    return tokens if tokens * values * model.dtype.itemsize <= free_bytes // 2 else None

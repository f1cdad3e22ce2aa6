"""Move each block to the path on which it is faster."""

import logging
import warnings

import torch
from torch import Tensor

from sparsetrain.common.devices import kernel_unsupported_reason
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.nn.sparse_ffn import SparseFFN

# So that no block flips from batch to batch, costs are smoothed and a path must win by a margin.
_SMOOTHING, _MARGIN = 0.1, 0.04
_HIGHEST_COST = 1.5  # the average need not remember how badly the sparse path once lost

log = logging.getLogger(__name__)


class PathChooser:
    """Acts on news one step old, which has reached the host without the GPU ever running dry."""

    def __init__(self, blocks: list[SparseFFN]) -> None:
        self._blocks = blocks
        self._smoothed: Tensor | None = None
        self._news: Tensor | None = None
        self._arrived: torch.cuda.Event | None = None

    def news(self) -> list[list[float]]:
        """What the next `update` will act on: each block's smoothed cost, and the bytes in its numbers."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return [] if self._news is None else self._news.tolist()

    def post(self, news: Tensor) -> None:
        self._smoothed, self._news = news[:, 0], news.to("cpu", non_blocking=True)
        self._arrived = (
            torch.cuda.current_stream(news.device).record_event() if news.is_cuda else None
        )

    def update(self, costs: Tensor, step: int) -> None:
        """`costs` [blocks] is this step's sparse time over dense time."""
        for index, (block, (cost, itemsize)) in enumerate(
            zip(self._blocks, self.news(), strict=False)
        ):
            faster = (
                "sparse" if cost < 1 - _MARGIN else "dense" if cost > 1 + _MARGIN else block.path
            )
            if faster == block.path:
                continue
            dtype = torch.bfloat16 if itemsize == 2 else torch.float32
            if (
                faster == "sparse"
                and costs.device.type != "cpu"
                and (why := kernel_unsupported_reason(costs.device, dtype))
            ):
                warnings.warn(
                    f"Sparse layers stay on the dense path: {why}.", FallbackWarning, stacklevel=1
                )
            else:
                block.path = faster
                log.info("Step %d: layer %d moves to the %s path.", step, index, faster)
        costs = costs.float().clamp(max=_HIGHEST_COST)
        smoothed = costs if self._smoothed is None else self._smoothed.lerp(costs, _SMOOTHING)
        self.post(
            torch.stack([smoothed, torch.stack([block._itemsize for block in self._blocks])], 1)
        )

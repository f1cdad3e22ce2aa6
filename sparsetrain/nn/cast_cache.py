"""Linear layers that cast their weights once for all the micro-batches of an optimizer step.

The cache itself is in `sparsetrain.ops.cast_cache`.
"""

from torch import Tensor, nn

from sparsetrain.nn.sparse_ffn import find_sparse_ffns, sparse_ffn_projections
from sparsetrain.ops import cast_cache


class CastCacheLinear(nn.Linear):
    """An `nn.Linear` that reuses the low-precision cast of its weight while the cache is active."""

    def forward(self, input: Tensor) -> Tensor:
        return cast_cache.linear(input, self.weight, self.bias)


def enable_cast_cache(model: nn.Module) -> list[Tensor]:
    """Make every plain `nn.Linear` of `model` use the cast cache, and return their weights.

    The projections of a `SparseFFN` keep their class, because the FFN never calls them and its ops
    already use the cache. Their weights are returned too, except for a fused gate and up: the cache
    knows a weight by its address, which that one shares with its first half.
    """
    linears = [module for module in model.modules() if type(module) is nn.Linear]
    ffn_projections = sparse_ffn_projections(model)
    for linear in linears:
        if linear not in ffn_projections:
            linear.__class__ = CastCacheLinear
    fused = {ffn._relu_proj for ffn in find_sparse_ffns(model) if ffn._layout.gate_half is not None}
    return [linear.weight for linear in linears if linear not in fused]

"""Linear layers that are cast once for all the micro-batches of a step. See ops/held.py."""

from torch import Tensor, nn

from sparsetrain.nn.sparse_ffn import SparseFFN
from sparsetrain.ops import cast_cache


class HeldLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return cast_cache.linear(input, self.weight, self.bias)


def enable_cast_cache(model: nn.Module) -> list[Tensor]:
    """Return the weights of the model's Linear layers, all of which then gain from being held."""
    blocks = [module for module in model.modules() if isinstance(module, SparseFFN)]
    layers = [module for module in model.modules() if type(module) is nn.Linear]
    for layer in set(layers).difference(*(block._layers() for block in blocks)):
        layer.__class__ = HeldLinear
    return [layer.weight for layer in layers]

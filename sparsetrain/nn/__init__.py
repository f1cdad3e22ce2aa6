"""PyTorch modules built on `sparsetrain.ops`, and the controller that makes them sparse.

Nothing here depends on a trainer. The public names are imported on first use, so that reading a
config does not import torch.
"""

from typing import TYPE_CHECKING

from sparsetrain.common.lazy import lazy_names

if TYPE_CHECKING:
    from sparsetrain.nn.controller import SparsityController
    from sparsetrain.nn.fmm_linear import FmmLinear, patch_linears
    from sparsetrain.nn.settings import SparsitySettings
    from sparsetrain.nn.sparse_ffn import SparseFFN

__all__ = ["FmmLinear", "SparseFFN", "SparsityController", "SparsitySettings", "patch_linears"]

_MODULES = {
    "FmmLinear": "fmm_linear",
    "SparseFFN": "sparse_ffn",
    "SparsityController": "controller",
    "SparsitySettings": "settings",
    "patch_linears": "fmm_linear",
}

__getattr__ = lazy_names(__name__, _MODULES)

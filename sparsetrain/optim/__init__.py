"""Optimizers that work with any trainer.

`MatrixOptimizer`, in matrix_optimizer.py, is the base class of the optimizers that update a weight
matrix as a whole. Its docstring says how to add one. registry.py lists the values of `optim.name`.

The public names load on first use, so that reading a config does not import torch.
"""

from typing import TYPE_CHECKING

from sparsetrain.common.lazy import lazy_names

if TYPE_CHECKING:
    from sparsetrain.optim.muon import Muon, NorMuon
    from sparsetrain.optim.shampoo import Shampoo

__all__ = ["Muon", "NorMuon", "Shampoo"]

__getattr__ = lazy_names(__name__, {"Muon": "muon", "NorMuon": "muon", "Shampoo": "shampoo"})

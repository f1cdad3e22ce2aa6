"""Optimizers, free of any trainer.

Names load on first use, so that reading a config does not import torch.
"""

from typing import TYPE_CHECKING

from sparsetrain.common.lazy import lazy_names

if TYPE_CHECKING:
    from sparsetrain.optim.shampoo import Shampoo

__all__ = ["Shampoo"]

__getattr__ = lazy_names(__name__, {"Shampoo": "shampoo"})

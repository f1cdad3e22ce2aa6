"""Optimizers, free of any trainer."""

from sparsetrain.optim.shampoo import Shampoo

__all__ = ["Shampoo"]

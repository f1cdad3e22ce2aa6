"""The Shampoo optimizer. docs/reference/optimizers.md gives the algorithm and its limits."""

from sparsetrain.optim.shampoo.optimizer import Shampoo

__all__ = ["Shampoo"]

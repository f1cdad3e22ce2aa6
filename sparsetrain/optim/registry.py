"""The table of the optimizers that `optim.name` can choose.

The config checks, the trainer, the memory estimate and the checkpoint checks all consult this table
and name no optimizer themselves. Importing it does not import torch.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from sparsetrain import optim

if TYPE_CHECKING:
    from sparsetrain.optim.matrix_optimizer import MatrixOptimizer

# A matrix optimizer is listed under its class's `name`, with a function that returns the class, so
# that the class is imported only when a run needs it. None stands for `torch.optim.AdamW`.
OPTIMIZERS: dict[str, Callable[[], type["MatrixOptimizer"]] | None] = {
    "adamw": None,
    "muon": lambda: optim.Muon,
    "normuon": lambda: optim.NorMuon,
    "shampoo": lambda: optim.Shampoo,
}


def is_matrix_optimizer(name: str) -> bool:
    """Return whether the named optimizer needs whole matrices, without importing it."""
    return OPTIMIZERS[name] is not None


def matrix_optimizer_class(name: str) -> type["MatrixOptimizer"] | None:
    """Import and return the class of the named optimizer, or return None for AdamW."""
    load_class = OPTIMIZERS[name]
    return None if load_class is None else load_class()


def saved_optimizer_name(state_dict: Mapping[str, Any]) -> str:
    """Return the name of the optimizer that wrote `state_dict`.

    A matrix optimizer stores its format header under its own name, and AdamW stores none.
    """
    for name in OPTIMIZERS:
        if is_matrix_optimizer(name) and name in state_dict:
            return name
    return "adamw"

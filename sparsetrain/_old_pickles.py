"""Let the packed models that version 0.1.0 pickled find their classes, which have since moved.

Unpickling imports `sparsetrain` before any of its modules, so the old modules exist in time.
"""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

_PREPARE = "inference.packing.prepare"
# For each old module, the present module and name of everything that a pickle can refer to.
_MOVED = {
    "models.joint": {
        "Joint": "inference.packing.fused_linear.FusedLinear",
        "JointPart": "inference.packing.fused_linear.FusedLinearPart",
    },
    "models.packing": {
        "PackedConv1D": f"{_PREPARE}.PackedConv1D",
        "ColumnConv1D": f"{_PREPARE}.ColumnMajorConv1D",
        "_refuse_weights": f"{_PREPARE}._refuse_new_weights",
    },
    "nn.thresholded": {"ColumnLinear": "nn.packed_linear.ColumnMajorLinear"},
}


def register_old_modules() -> None:
    """Add a stand-in for each old module to `sys.modules`. This imports nothing."""
    for old, names in _MOVED.items():
        module = ModuleType(f"sparsetrain.{old}")
        module.__file__ = __file__
        vars(module)["__getattr__"] = partial(_find, names)
        sys.modules[module.__name__] = module


def _find(names: dict[str, str], old_name: str) -> Any:
    if old_name not in names:
        raise AttributeError(old_name)
    module, _, name = names[old_name].rpartition(".")
    return getattr(importlib.import_module(f"sparsetrain.{module}"), name)

"""Hugging Face models with our blocks in them.

Names load on first use, so that reading a config does not import `transformers`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparsetrain.models.load import load_model
    from sparsetrain.models.patching import patch
    from sparsetrain.models.trainer import SparsityCallback

__all__ = ["SparsityCallback", "load_model", "patch"]

_MODULES = {"SparsityCallback": "trainer", "load_model": "load", "patch": "patching"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

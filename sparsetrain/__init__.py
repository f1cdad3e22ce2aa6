"""Turn sparsity into wall-clock speed for LLMs.

Subpackages load on first use, so that importing this one needs neither torch nor a GPU.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sparsetrain.common.errors import FallbackWarning, UserError

if TYPE_CHECKING:
    from sparsetrain.inference.api import generate, load_packed, pack

__version__ = "0.1.0"
__all__ = ["FallbackWarning", "UserError", "generate", "load_packed", "pack"]

_PUBLIC_SUBPACKAGES = ("callbacks", "compress", "formats", "models", "nn", "ops", "optim")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.inference.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

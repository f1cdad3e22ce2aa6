"""Turn sparsity into wall-clock speed for LLMs.

Subpackages load on first use, so that importing this one needs neither torch nor a GPU.
"""

import importlib
from types import ModuleType

from sparsetrain.common.errors import FallbackWarning, UserError

__version__ = "0.1.0"
__all__ = ["FallbackWarning", "UserError"]

_PUBLIC_SUBPACKAGES = ("callbacks", "compress", "formats", "models", "nn", "ops", "optim")


def __getattr__(name: str) -> ModuleType:
    if name in _PUBLIC_SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

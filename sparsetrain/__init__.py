"""Turn sparsity into wall-clock speed for LLMs.

Subpackages and functions load on first use, so importing this package needs no torch and no GPU.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sparsetrain._old_pickles import register_old_modules
from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.common.lazy import lazy_names

if TYPE_CHECKING:
    from sparsetrain.inference.generate import generate
    from sparsetrain.inference.packing.prepare import load_packed, pack

__version__ = "0.1.0"
__all__ = ["FallbackWarning", "UserError", "generate", "load_packed", "pack"]

_PUBLIC_SUBPACKAGES = ("callbacks", "compress", "formats", "models", "nn", "ops", "optim")
_FUNCTION_MODULES = {
    "generate": "inference.generate",
    "load_packed": "inference.packing.prepare",
    "pack": "inference.packing.prepare",
}
_load_function = lazy_names(__name__, _FUNCTION_MODULES)
register_old_modules()


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    return _load_function(name)

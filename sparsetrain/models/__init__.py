"""Build, load, patch, save and stream Hugging Face models.

The public names are imported on first use, so that reading a config does not import `transformers`.
"""

from typing import TYPE_CHECKING

from sparsetrain.common.lazy import lazy_names

if TYPE_CHECKING:
    from sparsetrain.models.load import load_model
    from sparsetrain.models.patching import patch
    from sparsetrain.models.trainer import SparsityCallback

__all__ = ["SparsityCallback", "load_model", "patch"]

_MODULES = {"SparsityCallback": "trainer", "load_model": "load", "patch": "patching"}

__getattr__ = lazy_names(__name__, _MODULES)

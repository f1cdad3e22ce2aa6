"""Import a package's public names on first use, so that importing the package itself is quick."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from sparsetrain.common.garbage import pause_garbage_collection


def lazy_names(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` for a package.

    Args:
        package: The package's `__name__`.
        modules: For each public name, the submodule that defines it.
    """

    def import_name(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with pause_garbage_collection():
            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return import_name

"""Pause Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Collect no cycles inside the `with` block.

    Importing torch and transformers takes a third less time in it, since the collector would
    otherwise scan their objects again and again as they pile up.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

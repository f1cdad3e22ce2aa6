"""Apply activation thresholds to every token, by hooks on whatever modules have the layers' names."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sparsetrain.common.errors import UserError
from sparsetrain.models.thresholds import read_thresholds
from sparsetrain.nn import SparseFFN
from sparsetrain.ops.thresholds import thresholded

log = logging.getLogger(__name__)


@dataclass
class Tally:
    """Counts weights, once for each token: all that the thresholded layers hold, and those that met a zero."""

    weights: int = 0
    used: Tensor | int = 0

    @property
    def skipped(self) -> int:
        return self.weights - int(self.used)

    @property
    def sparsity(self) -> float | None:
        return self.skipped / self.weights if self.weights else None

    def add(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        """A forward hook. It does not wait for the device."""
        self.weights += args[0].numel() * output.shape[-1]
        self.used = (
            self.used
            + args[0].count_nonzero().to(getattr(self.used, "device", None)) * output.shape[-1]
        )


class _Cutter:
    """Hands layers that read one tensor in turn one result, by which they still know that they share an input."""

    def __init__(self) -> None:
        self._held: tuple[Tensor, float, Tensor, set[nn.Module]] | None = None

    def __call__(
        self, threshold: float, module: nn.Module, args: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        held = self._held
        if held is None or held[0] is not args[0] or held[1] != threshold or module in held[3]:
            held = self._held = args[0], threshold, thresholded(args[0], threshold), set()
        held[3].add(module)
        return held[2], *args[1:]


def hookable(model: nn.Module, thresholds: Mapping[str, float]) -> dict[str, float]:
    """Leave out the layers that are gone, and those of a `SparseFFN`, which reads their weights itself."""
    inner = {
        layer
        for block in model.modules()
        if isinstance(block, SparseFFN)
        for layer in block._layers()
    }
    found = {}
    for name, threshold in thresholds.items():
        try:
            layer = model.get_submodule(name)
        except AttributeError:
            continue
        if not (hasattr(layer, "out_features") or hasattr(layer, "nf")):
            raise UserError(
                f"The model has a threshold for {name}, which is a {type(layer).__name__} and no linear layer."
            )
        if layer not in inner:
            found[name] = threshold
    return found


def thresholds_of(model: Any) -> dict[str, float]:
    """Those of its own that can apply. It logs the others."""
    found = hookable(model, stored := read_thresholds(model.config))
    if left := [name for name in stored if name not in found]:
        log.info(
            "%d layer(s) such as %s run without thresholds: they are gone, or in a SparseFFN.",
            len(left),
            left[0],
        )
    return found


@contextlib.contextmanager
def applying(
    model: nn.Module, thresholds: Mapping[str, float], tally: Tally | None = None
) -> Iterator[None]:
    """All of `thresholds` must be `hookable`."""
    cut = _Cutter()
    with contextlib.ExitStack() as hooks:
        for name, threshold in thresholds.items():
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(cut, threshold)))
            if tally is not None:
                hooks.enter_context(layer.register_forward_hook(tally.add))
        yield

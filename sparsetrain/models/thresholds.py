"""A model's activation thresholds: the record in its config, and hooks that apply them.

A layer's input with |x| <= threshold counts as zero (see ops/thresholds.py). The record is part of
the config so that it travels with the model. The hooks apply the thresholds to every token, for
evaluation and calibration. Decoding uses `ThresholdedLinear` instead.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import check_format, format_header
from sparsetrain.nn import SparseFFN
from sparsetrain.ops.thresholds import apply_threshold

log = logging.getLogger(__name__)

THRESHOLDS_KEY = "sparsetrain_thresholds"
"""The key of the record in config.json."""

_FORMAT = "threshold-record"
_VERSION = 1
_RECORD_NAME = f"{THRESHOLDS_KEY} in the model's config.json"


def _is_finite_and_non_negative(value: object) -> bool:
    return (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and 0 <= value <= sys.float_info.max
    )


def _parse_layers(layers: object, error_prefix: str) -> dict[str, float]:
    """Return the `layers` entry of a record as floats by name, or raise if it is not valid."""
    if not isinstance(layers, Mapping):
        raise UserError(f"{error_prefix}: its layers must map names to thresholds.")
    for name, value in layers.items():
        if not _is_finite_and_non_negative(value):
            raise UserError(
                f"{error_prefix}: the threshold of {name} must be a finite number, 0 or more, "
                f"not {value!r}."
            )
    return {name: float(value) for name, value in layers.items()}


def has_thresholds(config: PreTrainedConfig) -> bool:
    """Return whether the config has a record of thresholds, even one that cannot be read."""
    return getattr(config, THRESHOLDS_KEY, None) is not None


def read_thresholds(config: PreTrainedConfig) -> dict[str, float]:
    """Return each stored threshold by its layer's name in `named_modules()`, if there are any."""
    if not has_thresholds(config):
        return {}
    record = getattr(config, THRESHOLDS_KEY)
    check_format(record, _FORMAT, _VERSION, _RECORD_NAME)
    return _parse_layers(record.get("layers"), f"{_RECORD_NAME} is damaged")


def calibrated_sparsity(config: PreTrainedConfig) -> float:
    """Return the share of zero inputs that the thresholds were calibrated for, or 0 without any."""
    if not read_thresholds(config):
        return 0.0
    sparsity = getattr(config, THRESHOLDS_KEY).get("sparsity")
    if not (_is_finite_and_non_negative(sparsity) and sparsity <= 1):
        raise UserError(
            f"{_RECORD_NAME} is damaged: its sparsity must be a number from 0 to 1, "
            f"not {sparsity!r}."
        )
    return float(sparsity)


def store_thresholds(
    config: PreTrainedConfig, thresholds: Mapping[str, float], sparsity: float
) -> None:
    """Replace the config's thresholds with ones calibrated for this share of zero inputs."""
    layers = _parse_layers(thresholds, f"Cannot store {THRESHOLDS_KEY}")
    record = format_header(_FORMAT, _VERSION) | {"sparsity": float(sparsity), "layers": layers}
    setattr(config, THRESHOLDS_KEY, record)


def drop_thresholds(config: PreTrainedConfig) -> None:
    """Remove the config's thresholds, if it has any."""
    vars(config).pop(THRESHOLDS_KEY, None)


def sparse_ffn_layers(model: nn.Module) -> set[nn.Module]:
    """Return the linear layers whose weights a `SparseFFN` reads itself, without calling them."""
    ffns = (module for module in model.modules() if isinstance(module, SparseFFN))
    return {layer for ffn in ffns for layer in ffn._projections() if layer is not None}


def applicable_thresholds(model: Any, *, log_skipped: bool = True) -> dict[str, float]:
    """Return the model's stored thresholds, without those that cannot apply.

    A threshold cannot apply if its layer is gone, or belongs to a `SparseFFN`.
    """
    stored = read_thresholds(model.config)
    never_called = sparse_ffn_layers(model)
    applicable = {}
    for name, threshold in stored.items():
        try:
            layer = model.get_submodule(name)
        except AttributeError:
            continue
        if not (hasattr(layer, "out_features") or hasattr(layer, "nf")):  # `nf` in a Conv1D
            raise UserError(
                f"The model has a threshold for {name}, which is a {type(layer).__name__} "
                "and not a linear layer."
            )
        if layer not in never_called:
            applicable[name] = threshold

    skipped = [name for name in stored if name not in applicable]
    if skipped and log_skipped:
        log.info(
            "%d layer(s) such as %s run without thresholds: they are gone, or in a SparseFFN.",
            len(skipped),
            skipped[0],
        )
    return applicable


@dataclass
class SkippedWeightCounter:
    """Counts the weights of thresholded layers that meet a zero input, once for each token."""

    weights: int = 0
    """All weights of the layers."""
    used: Tensor | int = 0
    """The weights that met a non-zero input. It stays on the device until it is read."""

    @property
    def skipped(self) -> int:
        """The weights that met a zero input."""
        return self.weights - int(self.used)

    @property
    def sparsity(self) -> float | None:
        """The share of the weights that met a zero input, or None if nothing was counted."""
        return self.skipped / self.weights if self.weights else None

    def add(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        """Count one call of a layer. This is a forward hook, and it needs no host sync."""
        x = args[0]
        outputs = output.shape[-1]
        nonzeros = x.count_nonzero()
        if isinstance(self.used, Tensor):  # The layers may lie on several devices.
            nonzeros = nonzeros.to(self.used.device)
        self.weights += x.numel() * outputs
        self.used = self.used + nonzeros * outputs


class _MaskedInput(NamedTuple):
    """The result of applying a threshold to a tensor, and the layers that have been given it."""

    original: Tensor
    threshold: float
    masked: Tensor
    readers: set[nn.Module]


class _InputMasker:
    """A forward pre-hook that applies a threshold to a layer's input.

    Layers that read one tensor in turn, such as q, k and v, all get the same result object. Fused
    layers and calibration go by that identity to tell that they share an input.
    """

    def __init__(self) -> None:
        self._latest: _MaskedInput | None = None

    def __call__(
        self, threshold: float, module: nn.Module, args: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        x = args[0]
        latest = self._latest
        if (
            latest is None
            or latest.original is not x
            or latest.threshold != threshold
            or module in latest.readers  # A new pass has begun, and x may have been overwritten.
        ):
            latest = _MaskedInput(x, threshold, apply_threshold(x, threshold), readers=set())
            self._latest = latest
        latest.readers.add(module)
        return latest.masked, *args[1:]


@contextlib.contextmanager
def threshold_hooks(
    model: nn.Module,
    thresholds: Mapping[str, float],
    counter: SkippedWeightCounter | None = None,
) -> Iterator[None]:
    """Apply thresholds to every token inside a `with` block.

    Args:
        model: The model, or a part of one.
        thresholds: The thresholds by layer name. Each layer must exist, and not be in a SparseFFN.
        counter: Counts the weights that the thresholds skip.
    """
    masker = _InputMasker()
    with contextlib.ExitStack() as hooks:
        for name, threshold in thresholds.items():
            layer = model.get_submodule(name)
            mask_input = functools.partial(masker, threshold)
            hooks.enter_context(layer.register_forward_pre_hook(mask_input))
            if counter is not None:
                hooks.enter_context(layer.register_forward_hook(counter.add))
        yield

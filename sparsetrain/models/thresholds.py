"""A model's activation thresholds, kept in its config so that they travel with it.

An input of a layer with |x| <= threshold counts as zero. The two are compared as real numbers, and NaN is kept.
"""

import sys
from collections.abc import Mapping

from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import check_format, stamp

KEY = "sparsetrain_thresholds"
_FORMAT, _VERSION = "threshold-record", 1
_WHAT = f"{KEY} in the model's config.json"


def _is_magnitude(value: object) -> bool:
    return (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and 0 <= value <= sys.float_info.max
    )


def _checked(layers: object, what: str) -> dict[str, float]:
    if not isinstance(layers, Mapping):
        raise UserError(f"{what}: its layers must map names to thresholds.")
    for name, value in layers.items():
        if not _is_magnitude(value):
            raise UserError(
                f"{what}: the threshold of {name} must be a finite number from 0, not {value!r}."
            )
    return {name: float(value) for name, value in layers.items()}


def has_thresholds(config: PreTrainedConfig) -> bool:
    """Whether there is a record, even one that cannot be read."""
    return getattr(config, KEY, None) is not None


def read_thresholds(config: PreTrainedConfig) -> dict[str, float]:
    """Each threshold under its layer's name in `named_modules()`. Empty if the model has none."""
    if not has_thresholds(config):
        return {}
    check_format(record := getattr(config, KEY), _FORMAT, _VERSION, _WHAT)
    return _checked(record.get("layers"), f"{_WHAT} is damaged")


def calibrated_sparsity(config: PreTrainedConfig) -> float:
    """The share of zeros that the thresholds were chosen for. 0 if there are none."""
    sparsity = getattr(config, KEY).get("sparsity") if read_thresholds(config) else 0.0
    if not (_is_magnitude(sparsity) and sparsity <= 1):
        raise UserError(
            f"{_WHAT} is damaged: its sparsity must be a number from 0 to 1, not {sparsity!r}."
        )
    return float(sparsity)


def store_thresholds(
    config: PreTrainedConfig, thresholds: Mapping[str, float], sparsity: float
) -> None:
    """Replace the config's thresholds. `sparsity` is the share of zeros that they were calibrated for."""
    layers = _checked(thresholds, f"Cannot store {KEY}")
    setattr(config, KEY, stamp(_FORMAT, _VERSION) | {"sparsity": float(sparsity), "layers": layers})


def drop_thresholds(config: PreTrainedConfig) -> None:
    vars(config).pop(KEY, None)

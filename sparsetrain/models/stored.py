"""A model's tensors, each read only when it is asked for."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from sparsetrain.models.failures import explaining, reading_weights
from sparsetrain.models.folder_files import model_file, read_object, weight_files
from sparsetrain.models.load import is_twell_checkpoint, load_model

log = logging.getLogger(__name__)


class Stored:
    """Tensors under the names that their checkpoint gives them."""

    def __init__(self, name: str, places: Mapping[str, Tensor | str]) -> None:
        """A place is the tensor itself, or the safetensors file that holds it."""
        self.name, self._places = name, places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __getitem__(self, key: str) -> Tensor:
        """A view of the mapped file. Its pages count as used memory only while it lives."""
        if isinstance(place := self._places[key], Tensor):
            return place.detach()
        with explaining(f"Cannot read {key} of {self.name}"), safe_open(place, "pt") as file:
            return file.get_tensor(key)


def _in_files(source: str | Path) -> dict[str, str]:
    places: dict[str, str] = {}
    for path in weight_files(source):
        with safe_open(path, "pt") as file:
            places |= dict.fromkeys(file.keys(), path)
    return places


def open_stored(source: str | Path | PreTrainedModel) -> Stored:
    if isinstance(source, PreTrainedModel):
        return Stored(source.name_or_path or type(source).__name__, source.state_dict())
    if not is_twell_checkpoint(source):
        with reading_weights(source):
            if places := _in_files(source):
                return Stored(str(source), places)
    model = load_model(source)
    log.warning("%s is not in stock safetensors files, so all of it is held in memory.", source)
    return Stored(str(source), model.state_dict())


def generation_settings(source: str | Path | PreTrainedModel) -> bytes | None:
    """The text of the model's generation_config.json, in plain UTF-8."""
    if isinstance(source, PreTrainedModel):
        return source.generation_config.to_json_string().encode() if source.can_generate() else None
    path = model_file(source, "generation_config.json")
    return (json.dumps(read_object(path), indent=2) + "\n").encode() if path else None

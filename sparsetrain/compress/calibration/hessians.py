"""The folder format that stores the Hessians XᵀX of a model's layers.

A folder of Hessians has a manifest, `hessians.json`, that says what they were computed from, and a
safetensors file for each transformer block. This module must import without `transformers`.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import remove_partial, user_path, write_json
from sparsetrain.common.tensor_files import save_tensors
from sparsetrain.common.versions import check_format, format_header, read_versioned_json
from sparsetrain.compress.hessian import Hessian

MANIFEST = "hessians.json"
_FORMAT = "hessians"
_VERSION = 1

# What reading a block's file can raise if its header is cut short or has the wrong structure.
_DAMAGE_ERRORS = (SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class HessianOrigin:
    """The model and the samples that Hessians were computed from. The fields are stored as JSON.

    `model` and `data` are names for people to read: only their digests are compared.
    """

    model: str
    model_digest: str
    data: str
    data_digest: str
    samples: int
    seq_len: int
    dtype: str

    def describe_difference(self, other: "HessianOrigin") -> str | None:
        """Return a phrase for how this origin differs from `other`, or None if they agree."""
        if self.model_digest != other.model_digest:
            return f"another model ({self.model})"
        if self.data_digest != other.data_digest:
            return f"other samples ({self.samples} × {self.seq_len} tokens of {self.data})"
        if self.dtype != other.dtype:
            return f"another --dtype ({self.dtype})"
        return None


def block_path(folder: Path, block: int) -> Path:
    """Return the path of the file that holds one transformer block's Hessians."""
    return folder / f"block-{block:05}.safetensors"


def write_manifest(folder: Path, origin: HessianOrigin) -> None:
    """Write the `hessians.json` of `folder`."""
    write_json(folder / MANIFEST, format_header(_FORMAT, _VERSION) | dataclasses.asdict(origin))


def write_block(
    folder: Path,
    block: int,
    origin: HessianOrigin,
    hessians: Mapping[str, Hessian],
    layer_names: Mapping[str, Sequence[str]],
) -> None:
    """Write one block's `hessians`. For each, `layer_names` lists the layers that share it."""
    matrices = {name: hessian.matrix.cpu().contiguous() for name, hessian in hessians.items()}
    descriptions = {
        name: {
            "tokens": hessian.tokens,
            "sequences": hessian.sequences,
            "layers": list(layer_names[name]),
            "crc32": _checksum(matrices[name]),
        }
        for name, hessian in hessians.items()
    }
    header = (
        format_header(_FORMAT, _VERSION) | dataclasses.asdict(origin) | {"hessians": descriptions}
    )
    path = block_path(folder, block)
    remove_partial(folder, path.name)
    save_tensors(path, matrices, header)


def _checksum(matrix: Tensor) -> int:
    """Return the CRC-32 of the bytes of a contiguous matrix on the CPU."""
    return zlib.crc32(matrix.numpy().data)


def _damaged_block_error(path: Path, problem: object) -> UserError:
    return UserError(
        f"{path} is damaged ({problem}). Delete it, and `sparsetrain hessians` computes it again."
    )


def _parse_origin(record: Mapping[str, Any], path: Path) -> HessianOrigin:
    """Return the origin in the JSON `record`, which was read from `path`."""
    fields = dataclasses.fields(HessianOrigin)
    for field in fields:
        if not isinstance(record.get(field.name), field.type):  # type: ignore[arg-type]
            raise UserError(f"{path} is damaged: it has no valid {field.name}.")
    return HessianOrigin(**{field.name: record[field.name] for field in fields})


def read_manifest(folder: Path) -> HessianOrigin:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(f"{folder} holds no Hessians: it has no {MANIFEST}.")
    return _parse_origin(read_versioned_json(path, _FORMAT, _VERSION), path)


class _HessianLocation(NamedTuple):
    """The file and the tensor that hold a stored Hessian, with its counts."""

    path: Path
    name: str
    tokens: int
    sequences: int
    checksum: int | None
    """None in the files of release 0.1.0."""


def _index_block(path: Path, origin: HessianOrigin) -> dict[str, _HessianLocation]:
    """Check the header of one block's file, and return where each layer's Hessian lies."""
    locations: dict[str, _HessianLocation] = {}
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("sparsetrain", "null"))
            check_format(header, _FORMAT, _VERSION, str(path))
            for name, description in header["hessians"].items():
                tensor = file.get_slice(name)
                location = _HessianLocation(
                    path,
                    name,
                    description["tokens"],
                    description["sequences"],
                    description.get("crc32"),
                )
                rows, columns = tensor.get_shape()
                layers = description["layers"]
                if not (
                    rows == columns
                    and tensor.get_dtype() == "F32"
                    and isinstance(location.tokens, int)
                    and isinstance(location.sequences, int)
                    and all(isinstance(layer, str) for layer in layers)
                ):
                    raise TypeError(f"{name} is not a Hessian")
                locations |= dict.fromkeys(layers, location)
    except UserError:
        raise
    except _DAMAGE_ERRORS as error:
        raise _damaged_block_error(path, error) from error

    difference = _parse_origin(header, path).describe_difference(origin)
    if difference:
        raise UserError(f"{path} does not belong in its folder: it comes from {difference}.")
    return locations


def _read_hessian(location: _HessianLocation) -> Hessian:
    with safe_open(location.path, "pt") as file:
        matrix = file.get_tensor(location.name)
    if location.checksum is not None and location.checksum != _checksum(matrix):
        raise _damaged_block_error(location.path, f"the checksum of {location.name} is wrong")
    return Hessian(matrix, location.tokens, location.sequences)


class StoredHessians(Mapping[str, Hessian]):
    """A folder of Hessians, as a mapping from a layer's name to its `Hessian`.

    A Hessian is read onto the CPU, and its checksum verified, each time it is asked for. Layers
    that share an input give equal ones.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.origin = read_manifest(folder)
        self._locations: dict[str, _HessianLocation] = {}
        for path in sorted(folder.glob("block-*.safetensors")):
            self._locations |= _index_block(path, self.origin)

    def stored_name(self, layer: str) -> str:
        """Return the name of `layer`'s Hessian, which is that of the first layer to share it."""
        return self._locations[layer].name

    def tokens(self, layer: str) -> int:
        """Return how many tokens `layer`'s Hessian was summed over, without reading it."""
        return int(self._locations[layer].tokens)

    def verify(self) -> None:
        """Read every Hessian that has a checksum, and raise a `UserError` if one is damaged."""
        for location in dict.fromkeys(self._locations.values()):
            if location.checksum is not None:
                _read_hessian(location)

    def __getitem__(self, layer: str) -> Hessian:
        return _read_hessian(self._locations[layer])

    def __contains__(self, layer: object) -> bool:
        return layer in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def __str__(self) -> str:
        paths = {location.path for location in self._locations.values()}
        names = {location.name for location in self._locations.values()}
        megabytes = sum(path.stat().st_size for path in paths) / 1e6
        return (
            f"{self.folder} holds {len(names):,} Hessians for {len(self):,} layers in "
            f"{len(paths)} block(s), {megabytes:,.1f} MB, from {self.origin.samples:,} sequences "
            f"of up to {self.origin.seq_len:,} tokens."
        )


def load_hessians(folder: str | Path) -> StoredHessians:
    """Open a `folder` that `compute_hessians` wrote, as a mapping from layer names to Hessians.

    Every file's header is checked now, so a file that is cut short, or comes from another job, is
    refused before any Hessian is used. A Hessian's checksum is verified when it is read.
    """
    return StoredHessians(user_path(folder))

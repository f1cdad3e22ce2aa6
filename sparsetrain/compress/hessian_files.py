"""A folder of Hessians: `hessians.json` says what they came from, and each block has a safetensors file."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import remove_partial, user_path, write_json
from sparsetrain.common.tensor_files import save_tensors
from sparsetrain.common.versions import check_format, read_stamped, stamp
from sparsetrain.compress.hessian import Hessian

_FORMAT, _VERSION = "hessians", 1
MANIFEST = "hessians.json"


@dataclass(frozen=True)
class Origin:
    """What Hessians were computed from. The names are for people: only the digests are compared."""

    model: str
    model_digest: str
    data: str
    data_digest: str
    samples: int
    seq_len: int
    dtype: str

    def difference(self, other: "Origin") -> str | None:
        """How this one differs from `other`."""
        if self.model_digest != other.model_digest:
            return f"another model ({self.model})"
        if self.data_digest != other.data_digest:
            return f"other samples ({self.samples} × {self.seq_len} tokens of {self.data})"
        return None if self.dtype == other.dtype else f"another --dtype ({self.dtype})"


def block_file(folder: Path, block: int) -> Path:
    return folder / f"block-{block:05}.safetensors"


def _origin(stored: Mapping[str, Any], where: Path) -> Origin:
    fields = dataclasses.fields(Origin)
    if odd := [
        field.name
        for field in fields
        if not isinstance(stored.get(field.name), field.type)  # type: ignore[arg-type]
    ]:
        raise UserError(f"{where} is damaged: it has no proper {odd[0]}.")
    return Origin(*(stored[field.name] for field in fields))


def read_origin(folder: Path) -> Origin:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} holds no Hessians: it has no {MANIFEST}.")
    return _origin(read_stamped(folder / MANIFEST, _FORMAT, _VERSION), folder / MANIFEST)


def write_origin(folder: Path, origin: Origin) -> None:
    write_json(folder / MANIFEST, stamp(_FORMAT, _VERSION) | dataclasses.asdict(origin))


def write_block(
    folder: Path,
    block: int,
    origin: Origin,
    hessians: Mapping[str, Hessian],
    users: Mapping[str, Sequence[str]],
) -> None:
    facts = {
        name: {
            "tokens": hessian.tokens,
            "sequences": hessian.sequences,
            "layers": list(users[name]),
        }
        for name, hessian in hessians.items()
    }
    record = stamp(_FORMAT, _VERSION) | dataclasses.asdict(origin) | {"hessians": facts}
    path = block_file(folder, block)
    remove_partial(folder, path.name)
    save_tensors(path, {name: hessian.matrix for name, hessian in hessians.items()}, record)


def _read_header(path: Path, origin: Origin) -> dict[str, dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {}).get("sparsetrain", "null"))
            check_format(record, _FORMAT, _VERSION, str(path))
            for name, facts in record["hessians"].items():
                tensor, counts = file.get_slice(name), (facts["tokens"], facts["sequences"])
                (rows, columns), layers = tensor.get_shape(), facts["layers"]
                sound = (
                    rows == columns
                    and tensor.get_dtype() == "F32"
                    and all(isinstance(n, int) for n in counts)
                )
                if not sound or not all(isinstance(layer, str) for layer in layers):
                    raise TypeError(f"{name} is no Hessian")
    except UserError:
        raise
    except (
        SafetensorError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise UserError(
            f"{path} is damaged ({error}). Delete it, and `sparsetrain hessians` computes it anew."
        ) from error
    if difference := _origin(record, path).difference(origin):
        raise UserError(f"{path} does not belong in its folder: it comes from {difference}.")
    return dict(record["hessians"])


class StoredHessians(Mapping[str, Hessian]):
    """Layer name → its `Hessian`, read on the CPU when it is asked for. Layers that share an input give equal ones."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.origin = folder, read_origin(folder)
        self._places = {
            layer: (path, name, facts)
            for path in sorted(folder.glob("block-*.safetensors"))
            for name, facts in _read_header(path, self.origin).items()
            for layer in facts["layers"]
        }

    def stored_name(self, layer: str) -> str:
        """The first layer that uses the same Hessian."""
        return self._places[layer][1]

    def tokens(self, layer: str) -> int:
        return int(self._places[layer][2]["tokens"])

    def __getitem__(self, layer: str) -> Hessian:
        path, name, facts = self._places[layer]
        with safe_open(path, "pt") as file:
            return Hessian(file.get_tensor(name), facts["tokens"], facts["sequences"])

    def __contains__(self, layer: object) -> bool:
        return layer in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __str__(self) -> str:
        files, names = (
            {path for path, _, _ in self._places.values()},
            set(map(self.stored_name, self)),
        )
        size, origin = sum(path.stat().st_size for path in files), self.origin
        return (
            f"{self.folder} holds {len(names):,} Hessians for {len(self):,} layers in {len(files)} block(s), "
            f"{size / 1e6:,.1f} MB, from {origin.samples:,} sequences of up to {origin.seq_len:,} tokens."
        )


def load_hessians(folder: str | Path) -> StoredHessians:
    """Open what `compute_hessians` wrote. A damaged or foreign file is refused now."""
    return StoredHessians(user_path(folder))

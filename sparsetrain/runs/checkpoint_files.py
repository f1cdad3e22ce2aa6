"""Checkpoints on disk: one file, or a folder with a file from each rank. Either is read on any number of ranks."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import atomic
from sparsetrain.common.ranks import Ranks
from sparsetrain.common.versions import check_format, stamp

_WHOLE, _SHARD = "checkpoint", "checkpoint-shard"
_VERSIONS = {_WHOLE: 1, _SHARD: 2}  # in shards of version 1, every file has the same keys
_NAME = re.compile(r"step-(\d+)\.ckpt")


def checkpoint_path(run: Path, step: int) -> Path:
    return run / run_files.CHECKPOINTS / f"step-{step:08d}.ckpt"


def checkpoint_step(path: Path) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(path.name)) else None


def list_checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    paths = (run / run_files.CHECKPOINTS).glob("*")
    found = {step: path for path in paths if (step := checkpoint_step(path)) is not None}
    return dict(sorted(found.items()))


def piece(shape: torch.Size, start: int, values: Tensor) -> dict[str, Any]:
    """What stands for a tensor in one rank's file: the flattened tensor's entries from `start` on."""
    return {"piece_of": list(shape), "start": start, "values": values.cpu()}


class Scattered(NamedTuple):
    """A tensor that is still in pieces, mapped into memory."""

    shape: torch.Size
    pieces: list[tuple[int, Tensor]]

    @classmethod
    def of(cls, stored: "Scattered | Tensor") -> "Scattered":
        return (
            stored if isinstance(stored, Scattered) else cls(stored.shape, [(0, stored.flatten())])
        )

    def read_into(self, out: Tensor, start: int) -> None:
        """Fill `out` with the flattened tensor's entries from `start` on."""
        for at, values in self.pieces:
            low, high = max(at, start), min(at + len(values), start + len(out))
            if low < high:
                out[low - start : high - start].copy_(values[low - at : high - at])

    def whole(self) -> Tensor:
        return torch.cat([values for _, values in self.pieces]).view(self.shape)


def _damaged(path: Path, how: str) -> UserError:
    others = len(list_checkpoints(path.parent.parent)) > 1
    advice = "Delete it to go back to the one before." if others else "The run has no other."
    return UserError(f"The checkpoint {path} {how}. {advice}")


def _load(file: Path, name: str, checkpoint: Path) -> dict[str, Any]:
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except FileNotFoundError as error:
        raise _damaged(checkpoint, f"lacks {file.name}") from error
    except Exception as error:  # torch raises whatever its zip reader or its unpickler met
        where = "" if file == checkpoint else f", in {file.name}"
        raise _damaged(checkpoint, f"is damaged or holds more than tensors{where}") from error
    check_format(
        stored.get("sparsetrain") if isinstance(stored, dict) else None,
        name,
        _VERSIONS[name],
        str(file),
    )
    if not isinstance(stored.get("state_dict"), dict):
        raise _damaged(checkpoint, "holds no weights")
    return dict(stored)


def _merge(parts: list[Any], path: Path) -> Any:
    """Join the same place in each rank's file. All but pieces is the same on every rank that has it."""
    first = parts[0]
    if isinstance(first, dict) and "piece_of" in first:
        pieces = sorted(
            ((part["start"], part["values"]) for part in parts if len(part["values"])),
            key=lambda p: p[0],
        )
        shape, ends = torch.Size(first["piece_of"]), [at + len(values) for at, values in pieces]
        if [0, *ends] != [*(at for at, _ in pieces), shape.numel()]:
            raise _damaged(path, "has shards that do not fit together")
        return Scattered(shape, pieces)
    if isinstance(first, dict):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: _merge([part[key] for part in parts if key in part], path) for key in keys}
    return first


def _shard_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.pt"


def _open_shards(path: Path) -> dict[str, Any]:
    first = _load(_shard_file(path, 0), _SHARD, path)
    shards = [
        first,
        *(
            _load(_shard_file(path, rank), _SHARD, path)
            for rank in range(1, first["sparsetrain"]["ranks"])
        ),
    ]
    if any(
        shard["sparsetrain"] != first["sparsetrain"] | {"rank": rank}
        for rank, shard in enumerate(shards)
    ):
        raise _damaged(path, "has shards that do not fit together")
    return first | {
        "state_dict": _merge([shard["state_dict"] for shard in shards], path),
        "optimizer_states": [_merge([shard["optimizer_states"][0] for shard in shards], path)],
    }


def open_checkpoint(path: Path) -> dict[str, Any]:
    """Return a Lightning checkpoint, in which ZeRO's tensors are `Scattered`. No code is unpickled."""
    if not path.is_dir():
        return _load(path, _WHOLE, path)
    try:
        return _open_shards(path)
    except (LookupError, TypeError) as error:
        raise _damaged(path, "has shards that do not fit together") from error


def joined(stored: Any) -> Any:
    """Any part of an opened checkpoint, with whole tensors in it."""
    if isinstance(stored, Scattered):
        return stored.whole()
    if type(stored) is dict:
        return {key: joined(value) for key, value in stored.items()}
    return [joined(value) for value in stored] if isinstance(stored, list) else stored


def read_checkpoint(path: Path) -> dict[str, Any]:
    return dict(joined(open_checkpoint(path)))


def _save(checkpoint: dict[str, Any], file: Path, path: Path) -> None:
    try:
        file.parent.mkdir(exist_ok=True)
        with file.open("wb") as stream:
            torch.save(checkpoint, stream)
            stream.flush()
            os.fsync(stream.fileno())
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot write {path}; is the disk full? Earlier checkpoints stay. ({error})"
        ) from error


def write_whole(checkpoint: dict[str, Any], path: Path, ranks: Ranks) -> None:
    with ranks.together():
        if ranks.is_rank_zero:
            with atomic(path) as temporary:
                _save(
                    checkpoint | {"sparsetrain": stamp(_WHOLE, _VERSIONS[_WHOLE])}, temporary, path
                )


def write_shards(checkpoint: dict[str, Any], path: Path, ranks: Ranks) -> None:
    """The folder gets its name only once every rank's file is on disk."""
    with contextlib.ExitStack() as renaming:
        with ranks.together():
            name = renaming.enter_context(atomic(path)).name if ranks.is_rank_zero else ""
        temporary = path.with_name(ranks.gather(name)[0])
        facts = stamp(_SHARD, _VERSIONS[_SHARD]) | {
            "rank": ranks.rank,
            "ranks": ranks.size,
            "save": temporary.name,
        }
        with ranks.together():
            _save(checkpoint | {"sparsetrain": facts}, _shard_file(temporary, ranks.rank), path)
        with ranks.together():
            renaming.close()

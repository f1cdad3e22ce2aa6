"""Write, read and check a run's checkpoints on disk.

A checkpoint is a Lightning checkpoint that holds only tensors and plain values. It is either one
file, or a folder with one file from each rank (a *sharded* checkpoint). Under ZeRO, a rank's file
holds a *piece* in place of each weight and moment: a slice of the flattened tensor. Both forms can
be read on any number of ranks.

Each file is a zip archive with a CRC-32 for every tensor. torch never checks those, so
`verify_checkpoint` does.
"""

import contextlib
import errno
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.serialization import config
from transformers import PreTrainedConfig

from sparsetrain.common import run_files
from sparsetrain.common.devices import is_out_of_memory
from sparsetrain.common.errors import UserError, first_line
from sparsetrain.common.files import atomic
from sparsetrain.common.ranks import Ranks
from sparsetrain.common.versions import check_format, format_header
from sparsetrain.models.skeleton import build_skeleton
from sparsetrain.optim.registry import saved_optimizer_name

RUN_ID_KEY = "run_id"

_HEADER_KEY = "sparsetrain"
_FILE_FORMAT = "checkpoint"
_SHARD_FORMAT = "checkpoint-shard"
# In version 1 of the shard format, all ranks' files have the same keys. In version 2 they need not.
_VERSIONS = {_FILE_FORMAT: 1, _SHARD_FORMAT: 2}

_KEYS_NEEDED_TO_RESUME = ("global_step", "optimizer_states", "loops", "random")
_NAME_PATTERN = re.compile(r"step-(\d+)\.ckpt")
_MISMATCHED_SHARDS = "has shards that do not fit together"
_VERIFYING_THREADS = 8


class DamagedCheckpointError(UserError):
    """A checkpoint is not as it was written: it is cut short, has changed or lacks a part."""


# Paths


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / run_files.CHECKPOINTS / f"step-{step:08d}.ckpt"


def checkpoint_step(path: Path) -> int | None:
    """Return the step in a checkpoint's name, or None if `path` is not named like one."""
    match = _NAME_PATTERN.fullmatch(path.name)
    return int(match[1]) if match else None


def list_checkpoints(run_folder: Path) -> dict[int, Path]:
    """Return a run's checkpoints by step, oldest first."""
    paths = (run_folder / run_files.CHECKPOINTS).glob("*")
    by_step = {step: path for path in paths if (step := checkpoint_step(path)) is not None}
    return dict(sorted(by_step.items()))


def keep_marker(checkpoint: Path) -> Path:
    """Return the path of the empty file that keeps a checkpoint from ever being deleted."""
    return checkpoint.with_suffix(".keep")


def _shard_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.pt"


# Writing


def stored_piece(shape: torch.Size, start: int, values: Tensor) -> dict[str, Any]:
    """Return what a rank stores for its `values` of a flattened tensor, which begin at `start`."""
    return {"piece_of": list(shape), "start": start, "values": values.cpu()}


def write_checkpoint(checkpoint: dict[str, Any], path: Path, ranks: Ranks) -> None:
    """Write rank 0's `checkpoint` as one file, atomically. Every rank must call it."""
    header = format_header(_FILE_FORMAT, _VERSIONS[_FILE_FORMAT])
    with ranks.fail_together():
        if ranks.is_rank_zero:
            with atomic(path) as temporary:
                _save_file(checkpoint | {_HEADER_KEY: header}, temporary, path)


def write_sharded_checkpoint(checkpoint: dict[str, Any], path: Path, ranks: Ranks) -> None:
    """Write every rank's `checkpoint` into one folder. Every rank must call it.

    The folder has a temporary name until all ranks' files are on disk.
    """
    with contextlib.ExitStack() as pending_rename:
        temporary_name = ""
        with ranks.fail_together():
            if ranks.is_rank_zero:
                temporary_name = pending_rename.enter_context(atomic(path)).name
        temporary = path.with_name(ranks.gather(temporary_name)[0])

        # The temporary name is unique, so a reader can tell if files of two saves were mixed.
        header = format_header(_SHARD_FORMAT, _VERSIONS[_SHARD_FORMAT])
        header |= {"rank": ranks.rank, "ranks": ranks.size, "save": temporary.name}
        with ranks.fail_together():
            _save_file(checkpoint | {_HEADER_KEY: header}, _shard_file(temporary, ranks.rank), path)
        with ranks.fail_together():
            pending_rename.close()


def _save_file(contents: dict[str, Any], file: Path, checkpoint_path: Path) -> None:
    """Write `file` through to the disk. An error names `checkpoint_path`, not a temporary file."""
    try:
        file.parent.mkdir(exist_ok=True)
        with_checksums = config.patch("save.compute_crc32", True)  # type: ignore[attr-defined]
        with file.open("wb") as stream, with_checksums:
            torch.save(contents, stream)
            stream.flush()
            os.fsync(stream.fileno())
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot write {checkpoint_path}. Is the disk full? Earlier checkpoints are unchanged. "
            f"({error})"
        ) from error


# Reading


class TensorPieces(NamedTuple):
    """A stored tensor as memory-mapped pieces, so that a rank reads only the part that it needs."""

    shape: torch.Size
    pieces: list[tuple[int, Tensor]]
    """The (start, values) of each slice of the flattened tensor, in order."""

    def assemble(self) -> Tensor:
        return torch.cat([values for _, values in self.pieces]).view(self.shape)


def read_slice_into(out: Tensor, stored: TensorPieces | Tensor, start: int) -> None:
    """Fill the 1-D tensor `out` with the elements of the flattened `stored` from `start` on."""
    pieces = stored.pieces if isinstance(stored, TensorPieces) else [(0, stored.flatten())]
    for piece_start, values in pieces:
        low = max(piece_start, start)
        high = min(piece_start + len(values), start + len(out))
        if low < high:
            out[low - start : high - start].copy_(values[low - piece_start : high - piece_start])


def assemble_tensors(tree: Any) -> Any:
    """Return any part of an opened checkpoint with a whole tensor for each `TensorPieces`."""
    if isinstance(tree, TensorPieces):
        return tree.assemble()
    # A module's state dict is an OrderedDict with metadata. It holds no pieces, and stays as it is.
    if type(tree) is dict:
        return {key: assemble_tensors(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [assemble_tensors(value) for value in tree]
    return tree


def open_checkpoint(path: Path) -> dict[str, Any]:
    """Memory-map a checkpoint, with ZeRO's tensors as `TensorPieces`. No code is unpickled."""
    if not path.is_dir():
        return _load_file(path, _FILE_FORMAT, path)
    try:
        return _open_shards(path)
    except (LookupError, TypeError) as error:
        raise _damaged_checkpoint_error(path, _MISMATCHED_SHARDS) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return a checkpoint with whole tensors, whether or not it is sharded."""
    return dict(assemble_tensors(open_checkpoint(path)))


def _open_shards(path: Path) -> dict[str, Any]:
    first = _load_file(_shard_file(path, 0), _SHARD_FORMAT, path)
    header = first[_HEADER_KEY]
    shards = [first]
    for rank in range(1, header["ranks"]):
        shards.append(_load_file(_shard_file(path, rank), _SHARD_FORMAT, path))
    if any(shard[_HEADER_KEY] != header | {"rank": rank} for rank, shard in enumerate(shards)):
        raise _damaged_checkpoint_error(path, _MISMATCHED_SHARDS)

    weights = _merge_shards([shard["state_dict"] for shard in shards], path)
    optimizer_state = _merge_shards([shard["optimizer_states"][0] for shard in shards], path)
    return first | {"state_dict": weights, "optimizer_states": [optimizer_state]}


def _merge_shards(values: list[Any], path: Path) -> Any:
    """Merge the values that the ranks' files hold under the same key.

    Pieces are collected, and dicts are merged key by key. Any other value is the same on every rank
    that has it.
    """
    first = values[0]
    if not isinstance(first, dict):
        return first
    if "piece_of" in first:
        return _collect_pieces(values, path)
    keys = dict.fromkeys(key for value in values for key in value)
    return {
        key: _merge_shards([value[key] for value in values if key in value], path) for key in keys
    }


def _collect_pieces(stored: list[dict[str, Any]], path: Path) -> TensorPieces:
    """Sort the ranks' pieces of one tensor, and check that they cover it exactly once."""
    shape = torch.Size(stored[0]["piece_of"])
    pieces = [(piece["start"], piece["values"]) for piece in stored if len(piece["values"])]
    pieces.sort(key=lambda piece: piece[0])
    starts = [start for start, _ in pieces]
    stops = [start + len(values) for start, values in pieces]
    if [0, *stops] != [*starts, shape.numel()]:
        raise _damaged_checkpoint_error(path, _MISMATCHED_SHARDS)
    return TensorPieces(shape, pieces)


def _load_file(file: Path, format_name: str, checkpoint_path: Path) -> dict[str, Any]:
    """Memory-map one file of the checkpoint at `checkpoint_path`, and check its format header."""
    with _report_damage(file, checkpoint_path):
        contents = torch.load(file, map_location="cpu", weights_only=True, mmap=True)

    header = contents.get(_HEADER_KEY) if isinstance(contents, dict) else None
    check_format(header, format_name, _VERSIONS[format_name], str(file))
    if not isinstance(contents.get("state_dict"), dict):
        raise UserError(f"The checkpoint {checkpoint_path} holds no weights.")
    return dict(contents)


# Finding damage


def verify_checkpoint(path: Path) -> None:
    """Read all of a checkpoint, and raise a `DamagedCheckpointError` if a checksum is wrong."""

    def verify_file(file: Path) -> None:
        with _report_damage(file, path), zipfile.ZipFile(file) as archive:
            if record := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of {record} does not match")

    files = sorted(path.glob("rank-*.pt")) if path.is_dir() else [path]
    with ThreadPoolExecutor(_VERIFYING_THREADS) as threads:
        list(threads.map(verify_file, files))


@contextlib.contextmanager
def _report_damage(file: Path, checkpoint_path: Path) -> Iterator[None]:
    """Tell damage to `file` from other reasons why it cannot be read, which may pass."""
    where = "" if file == checkpoint_path else f" in {file.name}"
    try:
        yield
    except FileNotFoundError as error:
        raise _damaged_checkpoint_error(checkpoint_path, f"lacks {file.name}") from error
    except pickle.UnpicklingError as error:
        raise UserError(
            f"The checkpoint {checkpoint_path} holds more than tensors{where}, and is not loaded."
        ) from error
    except Exception as error:
        # A damaged archive makes its readers raise nearly anything, such as EINVAL from a seek.
        is_io_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_io_error or is_out_of_memory(error) or "mmap" in str(error):
            raise UserError(f"Cannot read {file}: {first_line(error)}") from error
        problem = f"is damaged{where} ({first_line(error)})"
        raise _damaged_checkpoint_error(checkpoint_path, problem) from error


def _damaged_checkpoint_error(path: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {path} {problem}.")


# Checking a checkpoint against its run


def check_belongs_to_run(
    checkpoint: Mapping[str, Any], path: Path, run_id: str, architecture: PreTrainedConfig
) -> None:
    """Refuse a checkpoint with another run's id, or with weights that do not fit the run's model.

    Only the weights' shapes are read. A checkpoint without a run id is judged by them alone.
    """
    if checkpoint.get(RUN_ID_KEY, run_id) != run_id:
        raise UserError(
            f"{path} comes from another run. Move it back. To start a run from it, use "
            "run.branch_from or model.pretrained."
        )
    if mismatch := _find_weight_mismatch(checkpoint["state_dict"], architecture):
        raise UserError(f"{path} does not fit its run's model: {mismatch}.")


def check_resumable(
    checkpoint: Mapping[str, Any], path: Path, step: int, optimizer_name: str
) -> None:
    """Refuse a checkpoint from which training cannot resume at `step` with the named optimizer."""
    for key in _KEYS_NEEDED_TO_RESUME:
        if key not in checkpoint:
            raise UserError(
                f"{path} lacks {key}. It can be exported, but the run cannot continue from it."
            )
    if checkpoint["global_step"] != step:
        raise UserError(
            f"{path} holds step {checkpoint['global_step']}. Give it its original name back."
        )
    if saved_optimizer_name(checkpoint["optimizer_states"][0]) != optimizer_name:
        raise UserError(f"{path} comes from another run: its optimizer is not {optimizer_name}.")


def _find_weight_mismatch(weights: Mapping[str, Any], architecture: PreTrainedConfig) -> str | None:
    """Describe the first difference between stored weights and an architecture, if there is one."""
    model = build_skeleton(architecture, torch.float32)
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    stored_shapes = {
        name.removeprefix("model."): tuple(getattr(tensor, "shape", ()))
        for name, tensor in weights.items()
    }
    for name, shape in stored_shapes.items():
        if name not in expected_shapes:
            return f"the model has no {name}"
        if shape != expected_shapes[name]:
            return f"{name} has shape {shape}, not {expected_shapes[name]}"
    # `named_parameters` lists a tied weight once, so it need only be stored under its first name.
    for name, _ in model.named_parameters():
        if name not in stored_shapes:
            return f"it lacks {name}"
    return None

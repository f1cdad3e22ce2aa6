"""Helpers that train the smoke preset, and that read what a run leaves in its folder."""

import contextlib
import json
import struct
from pathlib import Path
from unittest import mock

import torch
from wandb.proto.wandb_internal_pb2 import Record

from sparsetrain.common.ranks import SINGLE_PROCESS
from sparsetrain.config.load import load_config
from sparsetrain.data.sources import STDLIB, LocalFiles
from sparsetrain.runs.checkpoint_files import read_checkpoint
from sparsetrain.training.run import train

# An offline W&B run is a file header, followed by blocks of record fragments. A fragment's header
# holds a checksum of 4 bytes, its length in 2 bytes, and its type in 1.
WANDB_HEADER_BYTES = 7
WANDB_BLOCK_BYTES = 32768
WANDB_WHOLE_RECORD = 1
WANDB_LAST_FRAGMENT = 4

_compute_fingerprint = LocalFiles.fingerprint
_stdlib_fingerprints = {}


def _cached_fingerprint(files, cache):
    """Hash the standard library only once, since that is a sixth of the time of a short run."""
    if files.name != STDLIB:
        return _compute_fingerprint(files, cache)
    key = tuple(files.paths)
    if key not in _stdlib_fingerprints:
        _stdlib_fingerprints[key] = _compute_fingerprint(files, cache)
    return _stdlib_fingerprints[key]


def smoke(folder, *overrides, ranks=SINGLE_PROCESS):
    """Train the smoke preset, by default for six steps on the CPU, and return its metrics."""
    defaults = [
        f"run.dir={folder}",
        "train.accelerator=cpu",
        "train.steps=6",
        "wandb.mode=disabled",
    ]
    with mock.patch.object(LocalFiles, "fingerprint", _cached_fingerprint):
        train(load_config("smoke", [*defaults, *overrides]), ranks)
    return rows(folder)


def last_checkpoint(folder):
    return read_checkpoint(max(Path(folder, "checkpoints").glob("*.ckpt")))


def saved_weights(folder):
    """Return the weights in a run's last checkpoint."""
    return dict(last_checkpoint(folder)["state_dict"])


def saved_optimizer_state(folder):
    """Return each parameter's optimizer state in a run's last checkpoint."""
    return last_checkpoint(folder)["optimizer_states"][0]["state"]


def assert_same_weights(folder, other, atol=0):
    """Compare the weights in two runs' last checkpoints, by default bit for bit."""
    torch.testing.assert_close(saved_weights(folder), saved_weights(other), rtol=0, atol=atol)


@contextlib.contextmanager
def saved_storages(model):
    """Yield the bytes of each storage that is saved for backward, besides the model's weights."""
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    saved = {}

    def count(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield saved


def contents(folder):
    """Return {path: bytes} for every file under `folder` except a lock file."""
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def rows(folder):
    """Return a run's metrics, as one dict for each logged step."""
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def column(metrics, name):
    """Return the values of one metric, from the rows that have it."""
    return [row[name] for row in metrics if name in row]


def wandb_records(path):
    """Yield the records in the file of an offline W&B run."""
    data = Path(path).read_bytes()
    record = b""
    for block_start in range(0, len(data), WANDB_BLOCK_BYTES):
        position = max(block_start, WANDB_HEADER_BYTES)
        block_end = min(block_start + WANDB_BLOCK_BYTES, len(data))
        while block_end - position >= WANDB_HEADER_BYTES:
            length, fragment_type = struct.unpack_from("<HB", data, position + 4)
            position += WANDB_HEADER_BYTES
            record += data[position : position + length]
            position += length
            if fragment_type in (WANDB_WHOLE_RECORD, WANDB_LAST_FRAGMENT):
                yield Record.FromString(record)
                record = b""


def wandb_values(items):
    """Return the items of a W&B history or config record as a dict."""
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

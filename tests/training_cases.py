"""Helpers for tests that train."""

import json
import struct
from pathlib import Path
from unittest import mock

from wandb.proto.wandb_internal_pb2 import Record

from sparsetrain.common.ranks import SINGLE_PROCESS
from sparsetrain.config.load import load_config
from sparsetrain.data.sources import STDLIB, Files
from sparsetrain.runs.checkpoint_files import read_checkpoint
from sparsetrain.training.run import train

_stdlib_fingerprints = {}


def _fingerprint(files, cache, compute=Files.fingerprint):
    """Hashing the standard library is a sixth of a short run, and it does not change."""
    if files.name != STDLIB:
        return compute(files, cache)
    if (key := tuple(files.paths)) not in _stdlib_fingerprints:
        _stdlib_fingerprints[key] = compute(files, cache)
    return _stdlib_fingerprints[key]


def smoke(folder, *overrides, ranks=SINGLE_PROCESS):
    """Train the smoke preset, on the CPU unless told otherwise, and return its metrics."""
    usual = [f"run.dir={folder}", "train.accelerator=cpu", "train.steps=6", "wandb.mode=disabled"]
    with mock.patch.object(Files, "fingerprint", _fingerprint):
        train(load_config("smoke", [*usual, *overrides]), ranks)
    return rows(folder)


def last_checkpoint(folder):
    return read_checkpoint(max(Path(folder, "checkpoints").glob("*.ckpt")))


def weights(folder):
    return dict(last_checkpoint(folder)["state_dict"])


def moments(folder):
    return last_checkpoint(folder)["optimizer_states"][0]["state"]


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def column(table, name):
    return [row[name] for row in table if name in row]


def wandb_records(path):
    """Parse an offline run: a 7-byte header, then 32 KiB blocks of checksummed record fragments."""
    data, pending = Path(path).read_bytes(), b""
    for block in range(0, len(data), 32768):
        at, end = max(block, 7), min(block + 32768, len(data))
        while end - at >= 7:
            length, kind = struct.unpack_from("<HB", data, at + 4)
            pending += data[at + 7 : at + 7 + length]
            at += 7 + length
            if kind in (1, 4):  # a whole record, or its last fragment
                yield Record.FromString(pending)
                pending = b""


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

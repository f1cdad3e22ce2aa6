"""Up to how many tokens a pruned layer is multiplied as it is stored, and from where on it is expanded first."""

import functools
import math

import torch

from sparsetrain.atlas import records as stored
from sparsetrain.atlas.records import Record
from sparsetrain.common.devices import device_name

PATHS = ("sparse", "expand")
# Where nothing was measured. On an H100, expanding takes about as long as two or three passes of 64 tokens.
_MOST_SPARSE_TOKENS = 128
_REACH = 4.0  # a measurement speaks for layers with up to this many times more or fewer weights


@functools.cache
def most_sparse_tokens(device: torch.device, outputs: int, inputs: int) -> int:
    """By the nearest measured layer: at least its last win, and under the first clear loss after that."""

    def distance(record: Record) -> float:
        return abs(math.log(record.shape[1] * record.shape[2] / max(outputs * inputs, 1)))

    here = (
        record
        for record in stored.records()
        if (record.op, record.device) == ("spmm", device_name(device))
    )
    if not (
        known := [
            record for record in here if record.accurate and distance(record) <= math.log(_REACH)
        ]
    ):
        return _MOST_SPARSE_TOKENS
    nearest = min(known, key=distance).shape[1:]
    sparse, expand = (
        {r.shape[0]: r for r in known if (r.path, r.shape[1:]) == (path, nearest)} for path in PATHS
    )
    both = ((tokens, sparse[tokens], expand[tokens]) for tokens in sparse.keys() & expand.keys())
    won = {
        tokens: ours.speedup * (1 + ours.noise) >= other.speedup * (1 - other.noise)
        for tokens, ours, other in both
    }
    last_win = max((tokens for tokens in won if won[tokens]), default=0)
    first_loss = min((tokens for tokens in won if tokens > last_win), default=2**62)
    return min(max(_MOST_SPARSE_TOKENS, last_win), first_loss - 1)

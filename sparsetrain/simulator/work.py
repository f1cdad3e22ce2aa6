"""One product's strips, dealt out to multiprocessors and warps as spmspv.cu deals them."""

import itertools
from dataclasses import dataclass

import numpy as np

from sparsetrain.formats.rlc_csc import UNIT, RlcCsc, strip_count
from sparsetrain.kernels.decode.spmspv import LISTED, Shape, block_shape, scatter, team_size
from sparsetrain.simulator.decoder import decode, extents

UNIT_BYTES = 2 * UNIT + UNIT // 2
SAMPLED = 12
_SHARED_ROOM = 227 * 1024  # an H100's, for a block

Block = list[list[np.ndarray]]
"""For each look at the columns, the strips that each warp takes."""


@dataclass(frozen=True)
class Work:
    """Of a few multiprocessors, from the busiest to the idlest. Their strips are numbered from 0."""

    shape: Shape
    blocks: list[Block]
    units: np.ndarray
    """[strips]."""
    rows: np.ndarray
    """[strips, STRIP], as decoded."""
    all_bytes: int
    """That all multiprocessors read, and not only these."""


def deal(listed: np.ndarray, shape: Shape, multiprocessors: int) -> list[Block]:
    """Every block's strips, as indices into `listed`: [strips, inputs], true where there is something to add."""
    jobs, columns = listed.shape
    team = team_size(shape, jobs, columns, multiprocessors)
    least, longer = divmod(columns, team)

    def look(warp: int, looked: int) -> np.ndarray:
        job, part = warp // team, warp % team * scatter(team) % team
        first, width = part * least + min(part, longer), least + (part < longer)
        seen = first + np.arange(looked, min(looked + LISTED, width))
        return job * columns + seen[listed[job, seen]]

    def pool(warps: range, looked: int) -> list[np.ndarray]:
        taken: list[np.ndarray] = []
        for _, mates in itertools.groupby(warps, lambda warp: warp // team):
            found = [look(warp, looked) for warp in mates]
            pooled = np.concatenate(found)
            taken += [pooled[at :: len(found)] for at in range(len(found))]
        return taken

    warps, looks = range(jobs * team), range(0, least + (longer > 0), LISTED)
    return [
        [pool(warps[base : base + shape.WARPS], looked) for looked in looks]
        for base in warps[:: shape.WARPS]
    ]


def sample(weight: RlcCsc, passing: np.ndarray, multiprocessors: int, count: int = SAMPLED) -> Work:
    """`passing` is true for the inputs that are not zero. `weight` has only their columns, since no others are read."""
    shape, extent = (
        block_shape(weight, _SHARED_ROOM),
        np.zeros((2, strip_count(weight.shape[0]), len(passing)), int),
    )
    extent[:, :, passing] = extents(weight)
    blocks, (starts, units) = deal(extent[1] > 0, shape, multiprocessors), extent.reshape(2, -1)
    loads = np.array(
        [sum(units[strips].sum() for look in block for strips in look) for block in blocks]
    )
    ranks = np.linspace(0, len(blocks) - 1, min(count, len(blocks))).round().astype(int)
    chosen = [blocks[at] for at in np.argsort(-loads, kind="stable")[ranks]]
    kept = np.sort(
        np.concatenate([strips for block in chosen for look in block for strips in look])
    )
    renumbered = [
        [[np.searchsorted(kept, strips) for strips in look] for look in block] for block in chosen
    ]
    rows = decode(weight, starts[kept], units[kept])
    return Work(shape, renumbered, units[kept], rows, int(loads.sum()) * UNIT_BYTES)

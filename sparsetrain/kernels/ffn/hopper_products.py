"""The products of Hopper's sparse block: twell_gate.cu, union_sample.cu and union_products.cu.

Matrices are contiguous and 16-bit, and their rows start on 16 bytes.
"""

import torch
from torch import Tensor

from sparsetrain.formats.twell import TILE
from sparsetrain.kernels import cuda
from sparsetrain.kernels.ffn.hopper_indices import Gated, Unions, Work, empty_gated
from sparsetrain.kernels.tiling import sm_count

_WIDTH = 2 * TILE
_HOT_GROUPS = 8  # whose jobs take so long that they must all start first


def _wide(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float()


def twell_gate(
    x: Tensor, weight: Tensor, bias: Tensor | None, firing: Tensor, counted: Tensor | None
) -> Gated:
    """Pack relu(x weightᵀ + bias). Each neuron's firings, on the tokens that `counted` marks, are added to `firing`."""
    (tokens, hidden), neurons = x.shape, len(weight)
    gated = empty_gated(x, neurons)
    clusters = min(-(-tokens // _WIDTH) * -(-neurons // _WIDTH), sm_count(x.device) // 2)
    cuda.launch(
        "twell_gate",
        x,
        grid=2 * clusters,
        shared_bytes=cuda.GEMM_SHARED_BYTES,
        arguments={
            "x": cuda.tensor_map(x, TILE),
            "weight": cuda.tensor_map(weight, TILE),
            "bias": _wide(bias),
            "words": gated.words,
            "counts": gated.counts,
            "firing": firing,
            "counted": counted,
            "tokens": tokens,
            "hidden": hidden,
            "neurons": neurons,
        },
    )
    return gated


def union_sample(
    x: Tensor, weight: Tensor, bias: Tensor | None, tiles: Unions, work: Work, spilled: bool
) -> Tensor:
    """Return x weightᵀ + bias as [seats, position in the tile's union]; if `spilled`, only for tiles not kept."""
    count, capacity = tiles.members.shape
    out = x.new_empty(count * TILE, capacity)
    cuda.launch(
        "union_sample",
        x,
        grid=sm_count(x.device),
        shared_bytes=cuda.GEMM_SHARED_BYTES,
        arguments={
            "x": x,
            "weight": weight,
            "bias": _wide(bias),
            "order": tiles.order,
            "members": tiles.members,
            "lengths": tiles.lengths,
            "spans": work.spans,
            "tallies": work.tallies,
            "out": out,
            "list": int(spilled),
            "tokens": x.shape[0],
            "hidden": x.shape[1],
            "capacity": capacity,
        },
    )
    return out


def _products(
    entries: Tensor,
    unions: Unions,
    sources: list[Tensor],
    bias: Tensor | None,
    outs: list[Tensor],
    add: bool = False,
) -> None:
    """By columns if there are several `outs`."""
    (owners, capacity), (rows, hidden), columns = unions.members.shape, outs[0].shape, len(outs) > 1
    jobs = owners * -(-hidden // _WIDTH) * (1 + columns)
    out, second_out, third_out = [*outs, None, None][:3]
    cuda.launch(
        "union_products",
        sources[0],
        grid=min(jobs, sm_count(sources[0].device)),
        shared_bytes=cuda.GEMM_SHARED_BYTES,
        defines={
            "COLUMNS": int(columns),
            "PAIR": len(outs) - 1 if columns else len(sources),
            "WIDE": int(outs[0].dtype == torch.float32),
            "ADD": int(add),
        },
        arguments={
            "entries": entries,
            "sizes": unions.sizes,
            "members": unions.members,
            "lengths": unions.lengths,
            "order": unions.order,
            "source": sources[0],
            "second_source": sources[-1],
            "bias": _wide(bias),
            "out": out,
            "second_out": second_out,
            "third_out": third_out,
            "owners": owners,
            "capacity": capacity,
            "hidden": hidden,
            "rows": rows,
            "hot": min(owners, _HOT_GROUPS) if columns else owners,
        },
    )


def union_rows(
    entries: Tensor, tiles: Unions, weights: list[Tensor], bias: Tensor | None
) -> Tensor:
    """Return Σᵢ hᵢ weights[i] + bias, where the tiles' entries hold one or two h."""
    out = weights[0].new_empty(len(tiles.order), weights[0].shape[1])
    _products(entries, tiles, weights, bias, [out])
    return out


def union_columns(
    entries: Tensor, groups: Unions, x: Tensor, dy: Tensor, outs: list[Tensor], add: bool
) -> None:
    """Write vᵀ x for each value v in the groups' entries, but vᵀ dy for the last. With `add`, add all but the last."""
    _products(entries, groups, [x, dy], None, outs, add)

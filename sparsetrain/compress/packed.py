"""The `pack-quantized` layout of compressed-tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.compress.grid import Grid, Scheme


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Each row into int32 words, lowest bits first, with codes shifted to start at zero."""
    shifted = F.pad(codes.view(torch.uint8) + (1 << bits - 1), (0, -codes.shape[1] % (32 // bits)))
    octets = shifted[:, ::2] | shifted[:, 1::2] << 4 if bits == 4 else shifted
    return octets.flatten().contiguous().view(torch.int32).view(len(codes), -1)


def _unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    shifted = torch.stack([octets & 15, octets >> 4], 2).flatten(1) if bits == 4 else octets
    return (shifted[:, :columns] - (1 << bits - 1)).view(torch.int8)


def pack_layer(key: str, codes: Tensor, grid: Grid, scheme: Scheme) -> dict[str, Tensor]:
    """The tensors that stand in for the weight `key`."""
    tensors = {
        "packed": _pack(codes, scheme.bits),
        "scale": grid.scales,
        "shape": torch.tensor(codes.shape),
    }
    if not scheme.symmetric:
        tensors["zero_point"] = _pack(grid.zeros.T, scheme.bits).T
    return {f"{key}_{part}": tensor for part, tensor in tensors.items()}


def unpack_layers(tensors: Mapping[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """Turn each packed layer back into a weight."""
    plain = dict(tensors)
    for key in [name.removesuffix("_packed") for name in tensors if name.endswith("weight_packed")]:
        (outputs, inputs), scales = plain.pop(f"{key}_shape").tolist(), plain.pop(f"{key}_scale")
        zeros = plain.pop(f"{key}_zero_point", None)
        zeros = (
            torch.zeros_like(scales) if zeros is None else _unpack(zeros.T, scheme.bits, outputs).T
        )
        plain[key] = Grid(scales, zeros).decode(
            _unpack(plain.pop(f"{key}_packed"), scheme.bits, inputs)
        )
    return plain


def quantization_config(scheme: Scheme, ignored: Iterable[str]) -> dict[str, Any]:
    """It names no order of activations: groups are static, so the order leaves no trace in the file."""
    weights = {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": scheme.symmetric,
        "dynamic": False,
    }
    weights |= (
        {"strategy": "group", "group_size": scheme.group_size}
        if scheme.group_size
        else {"strategy": "channel"}
    )
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}
        },
        "ignore": sorted(ignored),
    }

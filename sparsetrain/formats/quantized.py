"""Weights of 4 or 8 bits, in groups of inputs that share a scale and a zero point.

    weight[row, input] = scales[row, group] × (code − zero_points[row, group])

The codes stay as compressed-tensors stores them: unsigned, along each row, with the first code in
the lowest bits of an int32. So a checkpoint's tensors are used as they are.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.formats.packed import WEIGHTS_PER_CHUNK, PackedWeight

QUANTIZED_BITS = (4, 8)
GROUP_MULTIPLE = 8
"""A group's size is a multiple of this, so that no word holds the codes of two groups."""


def pack_nibbles(codes: Tensor) -> Tensor:
    """Put each two 4-bit codes of uint8 [..., n] into one byte, with the first in its low half."""
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Undo `pack_nibbles`."""
    # Move each byte's high code into a byte of its own. This is faster than interleaving.
    pairs = packed.to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


class CodedWeight(PackedWeight):
    """A matrix of integer codes and scales, in any layout. It comes from a quantized checkpoint.

    In every layout, the second dimension of `scales` and of `zero_points` counts the groups.
    """

    scales: Tensor
    zero_points: Tensor

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def is_symmetric(self) -> bool:
        return self.zero_points.shape[1] == 0

    @abstractmethod
    def dense_rows(self, rows: slice) -> Tensor:
        """Return some rows of the dense matrix."""

    def row_chunks(self, weights_per_chunk: int, multiple: int = 1) -> list[slice]:
        """Return slices of a `multiple` of rows, each with about so many weights."""
        outputs, inputs = self.shape
        step = max(weights_per_chunk // (inputs * multiple), 1) * multiple
        return [slice(start, start + step) for start in range(0, outputs, step)]

    def to_dense(self) -> Tensor:
        dense = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for rows in self.row_chunks(WEIGHTS_PER_CHUNK):
            dense[rows] = self.dense_rows(rows)
        return dense

    @staticmethod
    def _pack(dense: Tensor) -> tuple[Tensor, ...]:
        raise UserError("Packing would round the matrix. Use `sparsetrain quantize` for that.")


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedMatrix(CodedWeight):
    """A quantized matrix [outputs, inputs].

    Attributes:
        scales: [outputs, groups], in the matrix's dtype.
        words: int32 [outputs, inputs × bits / 32], the codes.
        zero_points: uint8 [outputs, groups], or [outputs, 0] if all are the middle code.
    """

    scales: Tensor
    words: Tensor
    zero_points: Tensor
    shape: torch.Size

    @classmethod
    def from_codes(
        cls, codes: Tensor, bits: int, scales: Tensor, zero_points: Tensor | None
    ) -> Self:
        """Pack uint8 `codes` [outputs, inputs], each below 2^bits."""
        as_bytes = codes if bits == 8 else pack_nibbles(codes)
        if zero_points is None:
            zero_points = codes.new_empty(len(codes), 0)
        return cls(scales, as_bytes.contiguous().view(torch.int32), zero_points, codes.shape)

    @classmethod
    def concatenate(cls, weights: Sequence[Self]) -> Self:
        """Stack the rows of weights that have the same `row_layout`."""
        parts = zip(*(weight._tensors() for weight in weights), strict=True)
        outputs = sum(weight.shape[0] for weight in weights)
        return cls._from_tensors([torch.cat(part) for part in parts], outputs, weights[0].shape[1])

    @property
    def bits(self) -> int:
        return 32 * self.words.shape[1] // self.shape[1]

    @property
    def row_layout(self) -> tuple[object, ...]:
        """All that describes a row's storage."""
        return self.shape[1], self.bits, self.group_size, self.is_symmetric, self.dtype

    def take_rows(self, rows: slice | Tensor) -> Self:
        """Return the matrix of some of the rows, which is still packed."""
        tensors = [tensor[rows] for tensor in self._tensors()]
        return self._from_tensors(tensors, len(tensors[0]), self.shape[1])

    def dense_rows(self, rows: slice) -> Tensor:
        codes = self.words[rows].view(torch.uint8)
        if self.bits == 4:
            codes = unpack_nibbles(codes)
        values = codes.to(self.dtype).unflatten(1, (-1, self.group_size))
        values -= 2 ** (self.bits - 1) if self.is_symmetric else self.zero_points[rows, :, None]
        return values.mul_(self.scales[rows, :, None]).flatten(1)

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.scales, self.words, self.zero_points

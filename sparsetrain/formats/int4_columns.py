"""A 4-bit weight that is stored by column, so that one token can skip the columns of small inputs.

The rows are cut into strips of 256, and the last strip is padded with rows whose scales are zero.
A column's codes in one strip fill a line of 128 bytes, with the first code in the lowest bits:

    codes         [strips, inputs, 128]
    scales        [strips, groups, 256]
    zero_points   [strips, groups, 128]     two in a byte, like the codes

This layout exists only in memory. It holds the same numbers as the `QuantizedMatrix` that it is
made from.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.formats.packed import WEIGHTS_PER_CHUNK
from sparsetrain.formats.quantized import CodedWeight, QuantizedMatrix, pack_nibbles, unpack_nibbles

STRIP_ROWS = 256
GROUP_MULTIPLE = 32
"""A group's size is a multiple of this, so that no warp tests the inputs of two groups at once."""


def _to_strips(rows: Tensor) -> Tensor:
    """Turn [rows, n] into [strips, n, 256], padded with zeros."""
    padded = F.pad(rows, (0, 0, 0, -len(rows) % STRIP_ROWS))
    return padded.unflatten(0, (-1, STRIP_ROWS)).mT.contiguous()


@dataclass(frozen=True, eq=False, repr=False)
class Int4Columns(CodedWeight):
    """A 4-bit matrix [outputs, inputs]. If it is symmetric, `zero_points` has no groups."""

    scales: Tensor
    codes: Tensor
    zero_points: Tensor
    shape: torch.Size

    @staticmethod
    def can_hold(weight: QuantizedMatrix) -> bool:
        """Return whether `from_rows` takes this weight."""
        return weight.bits == 4 and weight.group_size % GROUP_MULTIPLE == 0

    @classmethod
    def from_rows(cls, weight: QuantizedMatrix) -> Self:
        """Lay out a checkpoint's weight by column, on its own device."""
        outputs, inputs = weight.shape
        size = (ceil_div(outputs, STRIP_ROWS), inputs, STRIP_ROWS // 2)
        codes = weight.words.new_empty(size, dtype=torch.uint8)
        strips = max(WEIGHTS_PER_CHUNK // (STRIP_ROWS * inputs), 1)
        parts = zip(codes.split(strips), weight.words.split(strips * STRIP_ROWS), strict=True)
        for lines, words in parts:
            lines.copy_(pack_nibbles(_to_strips(unpack_nibbles(words.view(torch.uint8)))))
        zero_points = pack_nibbles(_to_strips(weight.zero_points))
        return cls(_to_strips(weight.scales), codes, zero_points, weight.shape)

    def dense_rows(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        strips = slice(start // STRIP_ROWS, ceil_div(stop, STRIP_ROWS))
        values = unpack_nibbles(self.codes[strips]).to(self.dtype)
        values = values.unflatten(1, (-1, self.group_size))
        values -= 8 if self.is_symmetric else unpack_nibbles(self.zero_points[strips])[:, :, None]
        dense = values.mul_(self.scales[strips, :, None]).flatten(1, 2).mT.flatten(0, 1)
        return dense[start % STRIP_ROWS :][: stop - start].contiguous()

    def row_chunks(self, weights_per_chunk: int, multiple: int = STRIP_ROWS) -> list[slice]:
        return super().row_chunks(weights_per_chunk, multiple)

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.scales, self.codes, self.zero_points

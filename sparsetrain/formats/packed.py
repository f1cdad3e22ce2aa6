"""What the formats of pruned weights have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError

BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
"""The types that can be packed, and integers as wide."""
AT_ONCE = 2**24
"""Weights, which bounds the scratch of packing and unpacking."""


class Packed(ABC):
    """A dataclass whose fields are some tensors, the values first, and then `shape`."""

    shape: torch.Size

    @classmethod
    def from_dense(cls, dense: Tensor) -> Self:
        """Pack a matrix without loss, on its device. NaN counts as a non-zero, and −0 as a zero."""
        name = cls.__name__
        if not isinstance(dense, Tensor) or dense.layout != torch.strided or dense.is_meta:
            raise UserError(f"{name} packs an ordinary tensor that holds its values.")
        if dense.dim() != 2:
            raise UserError(
                f"{name} packs a matrix, but this tensor has shape {tuple(dense.shape)}."
            )
        if dense.dtype not in BITS:
            raise UserError(
                f"{name} packs float16, bfloat16, float32 or float64, not {dense.dtype}."
            )
        return cls._of(cls._pack(dense.detach()), *dense.shape)

    @abstractmethod
    def to_dense(self) -> Tensor:
        """Unpack, in plain torch."""

    @staticmethod
    @abstractmethod
    def _pack(dense: Tensor) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def _tensors(self) -> tuple[Tensor, ...]: ...

    @classmethod
    def _of(cls, tensors: Sequence[Tensor], rows: int, columns: int) -> Self:
        return cls(*tensors, torch.Size((rows, columns)))  # type: ignore[call-arg]

    def to(self, device: torch.device | str) -> Self:
        if not isinstance(device, torch.device | str | int):
            advice = "For another type, cast the matrix and pack it."
            raise UserError(f"{type(self).__name__}.to takes a device, not {device}. {advice}")
        return self._of([tensor.to(device) for tensor in self._tensors()], *self.shape)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    @property
    def dtype(self) -> torch.dtype:
        return self._tensors()[0].dtype

    @property
    def device(self) -> torch.device:
        return self._tensors()[0].device

    def __repr__(self) -> str:
        rows, columns = self.shape
        return f"{type(self).__name__}({rows} × {columns}, {self.dtype}, {self.device}, {self.nbytes:,} bytes)"

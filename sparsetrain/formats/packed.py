"""The base class of packed weight matrices.

A subclass defines only how a matrix is stored. A `WeightFormat` (ops/packed.py) adds how it is
multiplied, and when a layer gets it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError

BITS_DTYPE = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
"""The dtypes that can be packed, each with the integer dtype of the same width."""

WEIGHTS_PER_CHUNK = 2**24
"""How many weights are packed or unpacked at a time. This bounds the scratch memory."""


class PackedWeight(ABC):
    """A weight matrix [outputs, inputs] that is stored in several tensors.

    A subclass is a dataclass whose fields are those tensors, followed by `shape`. The first tensor
    has the dtype of the matrix.
    """

    shape: torch.Size

    @classmethod
    def from_dense(cls, dense: Tensor) -> Self:
        """Pack a matrix on its own device. NaN counts as a non-zero, and −0 as a zero.

        Args:
            dense: [outputs, inputs], in float16, bfloat16, float32 or float64.
        """
        name = cls.__name__
        if not isinstance(dense, Tensor) or dense.layout != torch.strided or dense.is_meta:
            raise UserError(f"{name} packs an ordinary tensor that holds its values.")
        if dense.dim() != 2:
            raise UserError(
                f"{name} packs a matrix, but this tensor has shape {tuple(dense.shape)}."
            )
        if dense.dtype not in BITS_DTYPE:
            raise UserError(
                f"{name} packs float16, bfloat16, float32 or float64, not {dense.dtype}."
            )
        return cls._from_tensors(cls._pack(dense.detach()), *dense.shape)

    @abstractmethod
    def to_dense(self) -> Tensor:
        """Return the dense matrix, unpacked in PyTorch."""

    @staticmethod
    @abstractmethod
    def _pack(dense: Tensor) -> tuple[Tensor, ...]:
        """Return the tensors that store `dense`, in the order of the fields."""

    @abstractmethod
    def _tensors(self) -> tuple[Tensor, ...]:
        """Return the stored tensors, in the order of the fields."""

    def _ragged_tensors(self) -> tuple[Tensor, ...]:
        """Return the stored tensors whose length depends on the values, and not only on `shape`."""
        return ()

    @classmethod
    def _from_tensors(cls, tensors: Sequence[Tensor], rows: int, columns: int) -> Self:
        """Rebuild a weight from its `_tensors()`. A torch operator can take only the tensors."""
        return cls(*tensors, torch.Size((rows, columns)))  # type: ignore[call-arg]

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a weight whose tensors are the results of `function` on this one's."""
        return self._from_tensors([function(tensor) for tensor in self._tensors()], *self.shape)

    def to(self, device: torch.device | str) -> Self:
        """Return the same weight on `device`."""
        if not isinstance(device, torch.device | str | int):
            raise UserError(
                f"{type(self).__name__}.to takes a device, not {device}. "
                "For another dtype, cast the dense matrix and pack it."
            )
        return self._map_tensors(lambda tensor: tensor.to(device))

    @property
    def nbytes(self) -> int:
        """The total size of the stored tensors."""
        return sum(tensor.nbytes for tensor in self._tensors())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the dense matrix."""
        return self._tensors()[0].dtype

    @property
    def device(self) -> torch.device:
        """The device that holds the stored tensors."""
        return self._tensors()[0].device

    def __repr__(self) -> str:
        rows, columns = self.shape
        details = f"{rows} × {columns}, {self.dtype}, {self.device}, {self.nbytes:,} bytes"
        return f"{type(self).__name__}({details})"

"""The operands of an FP8 gate GEMM, which every backend of the sparse FFN takes."""

from typing import NamedTuple

from torch import Tensor


class Fp8Operands(NamedTuple):
    """What stands for x and the gate's weight in x weightᵀ. Each is its matrix times its scale.

    The matrices are contiguous and in E4M3, and each row starts at a multiple of 16 bytes. The
    scales are fp32 scalars on the device.
    """

    x: Tensor
    """[tokens, hidden]"""
    x_scale: Tensor
    weight: Tensor
    """[neurons, hidden]"""
    weight_scale: Tensor

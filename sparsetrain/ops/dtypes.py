"""The types in which ops multiply and sum."""

import torch
from torch import Tensor

NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8",
    torch.int8: "int8",
}


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that `F.linear` would multiply in."""
    follows = x.is_floating_point() and x.dtype != torch.float64 and not x.is_meta
    if follows and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept."""
    return torch.promote_types(dtype, torch.float32)


def dtype_name(x: Tensor, dtype: torch.dtype | None = None) -> str:
    """As the atlas and the command line call the type in which x is multiplied."""
    name = NAMES[dtype or x.dtype]
    return "tf32" if name == "fp32" and x.is_cuda and _uses_tf32() else name


@torch.compiler.assume_constant_result
def _uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_plain(x: Tensor) -> bool:
    """Whether a kernel can read x through its strides: it is not sparse, nested, sharded or quantized."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested

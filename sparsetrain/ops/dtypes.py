"""The dtypes in which the ops multiply and accumulate, and the tensors that kernels can read."""

import torch
from torch import Tensor

DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8",
    torch.int8: "int8",
}
"""The dtypes that `matmul` takes, with their names in the atlas and on the command line."""


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which `F.linear` would multiply x, given the autocast state."""
    follows_autocast = x.is_floating_point() and x.dtype != torch.float64 and not x.is_meta
    if follows_autocast and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which sums of `dtype` are accumulated: fp32, or fp64 for fp64."""
    return torch.promote_types(dtype, torch.float32)


def fp32_product_is_refused(dtype: torch.dtype) -> bool:
    """Return whether PyTorch is set to sum a GEMM of `dtype` in fp16, and so will not give fp32."""
    return dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation


def mm_in_accumulator_dtype(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Return `left @ right` in the accumulator dtype, added in place to `add_to` if given."""
    dtype = accumulator_dtype(left.dtype)
    if left.is_cuda and left.dtype != dtype:
        # cuBLAS returns fp32 from low-precision operands, so they need no fp32 copies.
        if add_to is None:
            return torch.mm(left, right, out_dtype=dtype)
        return torch.addmm(add_to, left, right, out_dtype=dtype, out=add_to)
    if add_to is None:
        return left.to(dtype) @ right.to(dtype)
    return add_to.addmm_(left.to(dtype), right.to(dtype))


def bmm_into(left: Tensor, right: Tensor, out: Tensor, add: bool) -> Tensor:
    """Write the batched `left @ right` to `out`, or add it. `out` may have a wider dtype."""
    if left.dtype == out.dtype:
        return out.baddbmm_(left, right, beta=int(add))
    if left.is_cuda:
        return torch.baddbmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
    return out.baddbmm_(left.to(out.dtype), right.to(out.dtype), beta=int(add))


def dtype_name(x: Tensor, dtype: torch.dtype | None = None) -> str:
    """Return the atlas's name for the precision in which x is multiplied, which may be "tf32".

    `dtype` is what x will be cast to, if that is not its own dtype.
    """
    name = DTYPE_NAMES[dtype or x.dtype]
    return "tf32" if name == "fp32" and x.is_cuda and _uses_tf32() else name


@torch.compiler.assume_constant_result
def _uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_plain_tensor(x: Tensor) -> bool:
    """Return whether a kernel can read x by its strides.

    It cannot if x is sparse or nested, or is a subclass such as a sharded or quantized tensor.
    """
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested

"""Match a launch's arguments, given by name, to the C signature of a kernel in csrc/.

The CUDA driver takes an untyped array of arguments, so a missing or misplaced one would silently
corrupt memory. The signatures are parsed from the sources, and so cannot get out of date.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.kernels.nvrtc import Defines, read_source

# The dtypes that a pointer to each C type accepts. A pointer to any other type, such as u32, uint4
# or a struct, reads packed words and accepts every dtype.
_POINTEE_DTYPES = {
    "bool": (torch.bool,),
    "u8": (torch.uint8,),
    "u16": (torch.bfloat16, torch.float16, torch.int16),
    "int": (torch.int32,),
    "i64": (torch.int64,),
    "u64": (torch.int64,),
    "float": (torch.float32,),
    "float4": (torch.float32,),
}
_INTEGER_TYPES = ("int", "u32", "i64", "u64")

# The names of the parameters, for each kernel whose arguments have been checked.
_checked_kernels: dict[tuple[str, Defines], list[str]] = {}


class KernelParameter(NamedTuple):
    """One parameter in a kernel's C signature."""

    name: str
    c_type: str
    """The type without its qualifiers, and without the star of a pointer."""
    is_pointer: bool


def split_kernel_name(kernel: str) -> tuple[str, str]:
    """Return the source file's stem and the C function's name.

    `SOURCE.KERNEL` stands for KERNEL_hopper in SOURCE.cu, and a name without a dot for both.
    """
    source, _, function = kernel.partition(".")
    return source, f"{function or source}_hopper"


@functools.cache
def signature(kernel: str) -> tuple[KernelParameter, ...]:
    """Parse a kernel's parameters from its source."""
    source, function = split_kernel_name(kernel)
    without_comments = re.sub(r"//.*", "", read_source(f"{source}.cu").decode())
    match = re.search(rf"\b{function}\(([^)]*)\)", without_comments)
    if match is None:
        raise TypeError(f"{source}.cu has no kernel {function}.")
    parameters = []
    for declaration in match[1].split(","):
        *_, c_type, name = re.findall(r"\w+", declaration)
        parameters.append(KernelParameter(name, c_type, is_pointer="*" in declaration))
    return tuple(parameters)


def _accepts(parameter: KernelParameter, value: Any) -> bool:
    if parameter.is_pointer:
        if not isinstance(value, Tensor):
            return value is None
        dtypes = _POINTEE_DTYPES.get(parameter.c_type)
        return dtypes is None or value.dtype in dtypes
    if parameter.c_type == "TensorMap":
        return hasattr(value, "getPtr")
    return parameter.c_type in _INTEGER_TYPES and type(value) is int


def check_arguments(kernel: str, arguments: Mapping[str, Any]) -> None:
    """Raise a TypeError unless `arguments` has exactly the kernel's parameters, of their types."""
    parameters = signature(kernel)
    names = [parameter.name for parameter in parameters]
    if missing := [name for name in names if name not in arguments]:
        raise TypeError(f"The launch of {kernel} lacks the arguments {', '.join(missing)}.")
    if unknown := [name for name in arguments if name not in names]:
        raise TypeError(f"The kernel {kernel} has no parameters {', '.join(unknown)}.")
    for parameter in parameters:
        value = arguments[parameter.name]
        if not _accepts(parameter, value):
            declared = f"{parameter.c_type}*" if parameter.is_pointer else parameter.c_type
            given = f"a {value.dtype} tensor" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(
                f"The kernel {kernel} takes {parameter.name} as {declared}, "
                f"but the launch gives {given}."
            )


def in_signature_order(kernel: str, defines: Defines, arguments: Mapping[str, Any]) -> list[Any]:
    """Return the values of `arguments` in the order of the kernel's parameters.

    To keep launches cheap, they are checked only at the kernel's first launch with these `defines`.
    """
    names = _checked_kernels.get((kernel, defines))
    if names is None:
        check_arguments(kernel, arguments)
        names = [parameter.name for parameter in signature(kernel)]
        _checked_kernels[kernel, defines] = names
    return [arguments[name] for name in names]

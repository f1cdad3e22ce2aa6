"""Match a launch's arguments, given by name, to the C signature of a kernel in csrc/.

The CUDA driver takes an untyped array of arguments, so a missing or misplaced one would corrupt memory silently.
"""

import functools
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SIXTEEN_BITS = (torch.bfloat16, torch.float16, torch.int16)
_POINTEE_DTYPES = {
    "bool": (torch.bool,),
    "u8": (torch.uint8,),
    "u16": _SIXTEEN_BITS,
    "int": (torch.int32,),
    "i64": (torch.int64,),
    "u64": (torch.int64,),
    "float": (torch.float32,),
    "float4": (torch.float32,),
}
"""A pointer to any other type, such as u32, uint4 or a struct, reads packed words and takes a tensor of any dtype."""
_INTEGER_TYPES = ("int", "u32", "i64", "u64")

_checked_kernels: set[tuple[Any, ...]] = set()


class Parameter(NamedTuple):
    name: str
    c_type: str
    """Without qualifiers, and without the star of a pointer."""
    is_pointer: bool


def split_kernel_name(kernel: str) -> tuple[str, str]:
    """Return the source file's stem and the C function of `SOURCE.KERNEL`, or of one name that stands for both."""
    source, _, function = kernel.partition(".")
    return source, f"{function or source}_hopper"


def read_source(file: str) -> bytes:
    return (resources.files("sparsetrain.csrc") / file).read_bytes()


@functools.cache
def signature(kernel: str) -> tuple[Parameter, ...]:
    """Read a kernel's parameters from its source."""
    source, function = split_kernel_name(kernel)
    text = re.sub(r"//.*", "", read_source(f"{source}.cu").decode())
    declaration = re.search(rf"\b{function}\(([^)]*)\)", text)
    if declaration is None:
        raise TypeError(f"{source}.cu has no kernel {function}.")
    parameters = []
    for declared in declaration[1].split(","):
        *_, c_type, name = re.findall(r"\w+", declared)
        parameters.append(Parameter(name, c_type, "*" in declared))
    return tuple(parameters)


def _accepts(parameter: Parameter, value: Any) -> bool:
    if parameter.is_pointer:
        if not isinstance(value, Tensor):
            return value is None
        return value.dtype in _POINTEE_DTYPES.get(parameter.c_type, (value.dtype,))
    if parameter.c_type == "TensorMap":
        return hasattr(value, "getPtr")
    return parameter.c_type in _INTEGER_TYPES and type(value) is int


def check_arguments(kernel: str, arguments: Mapping[str, Any]) -> None:
    """Raise a TypeError unless `arguments` has exactly the kernel's parameters, each with a value of its type."""
    parameters = signature(kernel)
    names = [parameter.name for parameter in parameters]
    if missing := [name for name in names if name not in arguments]:
        raise TypeError(f"The launch of {kernel} lacks the arguments {', '.join(missing)}.")
    if unknown := [name for name in arguments if name not in names]:
        raise TypeError(f"The kernel {kernel} has no parameters {', '.join(unknown)}.")
    for parameter in parameters:
        value = arguments[parameter.name]
        if not _accepts(parameter, value):
            declared = parameter.c_type + "*" * parameter.is_pointer
            given = f"a {value.dtype} tensor" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(
                f"The kernel {kernel} takes {parameter.name} as {declared}, but the launch gives {given}."
            )


def in_signature_order(
    kernel: str, defines: tuple[tuple[str, int], ...], arguments: Mapping[str, Any]
) -> list[Any]:
    """Return the values in the kernel's order. They are checked at the first launch with these `defines`."""
    if (kernel, defines) not in _checked_kernels:
        check_arguments(kernel, arguments)
        _checked_kernels.add((kernel, defines))
    return [arguments[parameter.name] for parameter in signature(kernel)]

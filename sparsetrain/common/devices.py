"""What a device is called, whether our kernels run on it, how to launch on it, and running out of its memory."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator

import torch

from sparsetrain.common.errors import UserError


@functools.cache
def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Say why Triton kernels cannot run, or return None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "the kernels need an Ampere or newer GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None


def kernel_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """The same for those that take only 16-bit numbers."""
    if (why := obstacle(device)) or dtype in (torch.bfloat16, torch.float16):
        return why
    return f"the kernels take only bfloat16 or float16, not {str(dtype).removeprefix('torch.')}"


def is_out_of_memory(error: RuntimeError) -> bool:
    """The CPU's allocator has no error class of its own."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    """Turn it into a `UserError` that gives `advice`, and how much was asked for."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"Out of memory. {advice} ({str(error).partition('. GPU ')[0]})") from error


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Launch there, and in the very types given."""
    with torch.cuda.device(device if device.type == "cuda" else -1), torch.autocast(device.type, enabled=False):
        yield

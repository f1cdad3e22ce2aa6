"""What a device is called, whether our kernels run on it, how to launch on it, and running out of its memory."""

import contextlib
import functools
import importlib.util
import re
from collections.abc import Iterator

import torch

from sparsetrain.common.dtype_names import short_dtype
from sparsetrain.common.errors import UserError, suggest


@functools.cache
def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


@functools.cache
def triton_unsupported_reason(device: torch.device) -> str | None:
    """Say why Triton kernels cannot run, or return None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "the kernels need an Ampere or newer GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None


def kernel_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """The same for those that take only 16-bit numbers."""
    if (why := triton_unsupported_reason(device)) or dtype in (torch.bfloat16, torch.float16):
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
def device_guard(device: torch.device) -> Iterator[None]:
    """Launch there, and in the very types given."""
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.autocast(device.type, enabled=False),
    ):
        yield


_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    found = re.fullmatch(r"auto|gpu|cuda(?::(\d+))?", name)
    if not found:
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    index = int(found[1] or 0)
    if index >= gpus:
        raise UserError(f"--device is {name}, but torch finds {gpus} CUDA device(s).")
    return torch.device("cuda", index)


def use_device(name: str) -> torch.device:
    """Also make it the current one, for a command whose timers and streams follow that."""
    if (device := choose_device(name)).type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` never means fp16, in which models trained in bf16 can overflow."""
    if name == "auto":
        name = "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else "fp32"
    name = short_dtype(name)
    if name not in _DTYPES:
        raise UserError(f"There is no --dtype {name}. {suggest(name, ['auto', *_DTYPES])}")
    return _DTYPES[name]

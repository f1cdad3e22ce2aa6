"""Choose a device and a dtype, check that our kernels run there, and report a lack of memory."""

import contextlib
import errno
import functools
import importlib.util
import os
import re
from collections.abc import Iterator

import torch

from sparsetrain.common.dtype_names import short_dtype
from sparsetrain.common.errors import UserError, suggest

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


# The --device and --dtype flags


def choose_device(name: str) -> torch.device:
    """Return the device for a `--device` of auto, cpu, gpu, cuda or cuda:N."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and gpu_count == 0):
        return torch.device("cpu")
    match = re.fullmatch(r"auto|gpu|cuda(?::(?P<index>\d+))?", name)
    if not match:
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    index = int(match["index"] or 0)
    if index >= gpu_count:
        raise UserError(f"--device is {name}, but torch finds {gpu_count} CUDA device(s).")
    return torch.device("cuda", index)


def use_device(name: str) -> torch.device:
    """Choose a device and make it the current one, which CUDA events and streams default to."""
    device = choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype for a `--dtype` of auto, fp32, bf16 or fp16.

    `auto` is bf16 on a GPU that supports it natively, and otherwise fp32. It is never fp16, in
    which models that were trained in bf16 can overflow.
    """
    if name == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "bf16" if has_bf16 else "fp32"
    name = short_dtype(name)
    if name not in _DTYPES:
        raise UserError(f"There is no --dtype {name}. {suggest(name, ['auto', *_DTYPES])}")
    return _DTYPES[name]


@functools.cache
def device_name(device: torch.device) -> str:
    """Return a GPU's model name, or the type of any other device in capitals, such as "CPU"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


# Running kernels


@functools.cache
def triton_unsupported_reason(device: torch.device) -> str | None:
    """Return why Triton kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "the kernels need an Ampere or newer GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None


def has_fp8(device: torch.device) -> bool:
    """Return whether a GPU multiplies in NVIDIA's FP8 formats."""
    # AMD's FP8 has other formats, and its compute capabilities another meaning.
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def kernel_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why our bf16 and fp16 kernels cannot run on `device` in `dtype`, or None."""
    if reason := triton_unsupported_reason(device):
        return reason
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the kernels take only bfloat16 or float16, not {str(dtype).removeprefix('torch.')}"
    return None


def device_guard(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` the current one and turn autocast off, so that tensors keep their dtypes."""
    on_device = torch.cuda.device(device if device.type == "cuda" else -1)  # -1 changes nothing
    # `torch.autocast` takes the host longer than a kernel launch, even where it changes nothing.
    if not torch.is_autocast_enabled(device.type):
        return on_device
    return _without_autocast(device.type, on_device)


@contextlib.contextmanager
def _without_autocast(device_type: str, on_device: torch.cuda.device) -> Iterator[None]:
    with on_device, torch.autocast(device_type, enabled=False):
        yield


# Running out of memory


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` says that a GPU or the host ran out of memory."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # Only its message identifies the error of the CPU allocator, or that of a failed mmap.
    message = str(error)
    return "can't allocate memory" in message or os.strerror(errno.ENOMEM) in message


@contextlib.contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Turn an out-of-memory error into a `UserError` with `advice` and the size that was needed."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        # torch's message gives the size first, and then a paragraph that starts "GPU 0 has ...".
        failed_allocation = str(error).partition(". GPU ")[0]
        raise UserError(f"Out of memory. {advice} ({failed_allocation})") from error

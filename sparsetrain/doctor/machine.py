"""What this machine has: versions, the device, compilers, the cache and the atlas. Looking changes nothing."""

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Callable
from functools import partial

import torch

from sparsetrain import __version__
from sparsetrain.atlas import records
from sparsetrain.common.cache import Cache
from sparsetrain.common.devices import device_name
from sparsetrain.common.errors import first_line
from sparsetrain.common.files import require_writable
from sparsetrain.kernels import cuda

_LIBRARIES = ("transformers", "lightning", "deepspeed", "wandb")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _device(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return (
            f"{device_name(device)} ({device} of {torch.cuda.device_count()}), compute capability "
            f"{gpu.major}.{gpu.minor}, {gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
        )
    if torch.cuda.is_available():
        why = "as asked"
    elif not torch.version.cuda:
        why = "since this torch was built without CUDA"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        why = f"since torch finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
    else:
        why = f"since torch finds no GPU with a driver for CUDA {torch.version.cuda}"
    return f"CPU ({platform.machine()}), {why}"


def _nvrtc() -> str:
    why = cuda.why_no_compiler()
    return (
        f"does not load: {why.splitlines()[0]}" if why else "{}.{}".format(*cuda.compiler_version())
    )


def _triton() -> str:
    import triton

    if triton.knobs.runtime.interpret:
        return f"{triton.__version__}, interpreting, since TRITON_INTERPRET is set"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    launchers = (
        f"builds its launchers with {compiler}"
        if compiler
        else "finds no C compiler: install gcc, or set CC"
    )
    return f"{triton.__version__}, {launchers}"


def _cache() -> str:
    root = Cache().root
    require_writable(root, root)
    return f"{root}, with {len(list(root.glob('kernels/*/kernel.cubin')))} compiled source(s)"


def _atlas(device: torch.device) -> str:
    own = records.own_file()
    known = [*records.read_file(records.SHIPPED), *(records.read_file(own) if own.exists() else [])]
    here = [record for record in known if record.device == device_name(device)]
    current = sum(record.libraries == records.libraries() for record in here)
    found = f"{len(here)} measurement(s) of this device" + (
        f", {current} with these libraries" if here else ""
    )
    yours = f"yours is {own}" if own.exists() else f"`sparsetrain probe` adds yours, in {own}"
    return f"{found}; {yours}"


def _or_why_not(find: Callable[[], str]) -> str:
    try:
        return find()
    except Exception as error:  # a broken library raises anything
        return f"not usable: {first_line(error)}"


def describe(device: torch.device) -> dict[str, str]:
    versions = {
        "sparsetrain": __version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}",
    } | {package: _version(package) for package in _LIBRARIES}
    parts: dict[str, Callable[[], str]] = {
        "device": partial(_device, device),
        "nvrtc": _nvrtc,
        "triton": _triton,
        "cache": _cache,
        "atlas": partial(_atlas, device),
    }
    return versions | {name: _or_why_not(find) for name, find in parts.items()}

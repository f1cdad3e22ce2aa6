"""Describe this machine's library versions, device, compilers, kernel cache and atlas.

Nothing here changes a file. In particular, a damaged atlas is reported and not moved aside.
"""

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


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe_device(device: torch.device) -> str:
    """Describe the GPU, or say why the device is a CPU."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return (
            f"{device_name(device)} ({device} of {torch.cuda.device_count()}), "
            f"compute capability {gpu.major}.{gpu.minor}, "
            f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
        )
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_available():
        reason = "as asked"
    elif not torch.version.cuda:
        reason = "since this torch was built without CUDA"
    elif visible_devices is not None:
        reason = f"since torch finds no GPU with CUDA_VISIBLE_DEVICES={visible_devices!r}"
    else:
        reason = f"since torch finds no GPU with a driver for CUDA {torch.version.cuda}"
    return f"CPU ({platform.machine()}), {reason}"


def _describe_nvrtc() -> str:
    if reason := cuda.compiler_unsupported_reason():
        return f"does not load: {reason.splitlines()[0]}"
    major, minor = cuda.compiler_version()
    return f"{major}.{minor}"


def _describe_triton() -> str:
    import triton

    if triton.knobs.runtime.interpret:
        return f"{triton.__version__}, interpreting, since TRITON_INTERPRET is set"
    if compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"):
        return f"{triton.__version__}, builds its launchers with {compiler}"
    return f"{triton.__version__}, finds no C compiler: install gcc, or set CC"


def _describe_cache() -> str:
    root = Cache().root
    require_writable(root, root)
    cubins = list(root.glob("kernels/*/kernel.cubin"))
    return f"{root}, with {len(cubins)} compiled source(s)"


def _describe_atlas(device: torch.device) -> str:
    user_atlas = records.user_atlas_path()
    all_records = records.read_atlas(records.SHIPPED_ATLAS)
    if user_atlas.exists():
        all_records += records.read_atlas(user_atlas)
        location = f"yours is {user_atlas}"
    else:
        location = f"`sparsetrain probe` adds yours, in {user_atlas}"

    device_records = [record for record in all_records if record.device == device_name(device)]
    coverage = f"{len(device_records)} measurement(s) of this device"
    if device_records:
        current = sum(record.libraries == records.library_versions() for record in device_records)
        coverage += f", {current} with these libraries"
    return f"{coverage}; {location}"


def _describe_or_report_error(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except Exception as error:  # A broken library can raise anything.
        return f"not usable: {first_line(error)}"


def describe_machine(device: torch.device) -> dict[str, str]:
    """Return a line about each library and component, by its name. A broken one says why."""
    return {
        "sparsetrain": __version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}",
        **{package: _installed_version(package) for package in _LIBRARIES},
        "device": _describe_or_report_error(partial(_describe_device, device)),
        "nvrtc": _describe_or_report_error(_describe_nvrtc),
        "triton": _describe_or_report_error(_describe_triton),
        "cache": _describe_or_report_error(_describe_cache),
        "atlas": _describe_or_report_error(partial(_describe_atlas, device)),
    }

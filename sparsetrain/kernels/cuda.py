"""Compile the sources in csrc/ with NVRTC, keep the results on disk, and launch them on torch's stream.

Both libraries come with torch's CUDA builds, so no toolkit or host compiler is needed.
"""

import ctypes
import functools
import importlib
import warnings
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.errors import FallbackWarning

Defines = tuple[tuple[str, int], ...]

_SHARED_BYTES = (4 * 48 + 1) * 1024  # the ring of tiles.cuh, and room to align it
_OPTIONS = ("--std=c++17", "--generate-line-info")
_HOPPER = "sm_90a"


@functools.cache
def _library(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


def _checked(answer: Sequence[Any]) -> Any:
    """Every call answers with a status, and then its results."""
    if int(answer[0]):
        raise RuntimeError(f"A CUDA call failed with {answer[0].name}.")
    return answer[1] if len(answer) == 2 else answer[1:]


def compiler_version() -> tuple[int, ...]:
    return tuple(_checked(_library("nvrtc").nvrtcVersion()))


def why_no_compiler() -> str | None:
    try:
        compiler_version()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


@functools.cache
def _target(device: torch.device | int) -> str:
    capability = torch.cuda.get_device_capability(device)
    return _HOPPER if capability == (9, 0) else "sm_{}{}".format(*capability)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Whether Hopper's own kernels can run. If only their compiler is missing, it warns once."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return False
    if why := why_no_compiler():
        warnings.warn(f"Triton's slower kernels run in place of Hopper's own: {why}", FallbackWarning, stacklevel=2)
    return not why


@functools.cache
def shared_limit(device: torch.device | int) -> int:
    """The most shared memory that a block may ask for, in bytes."""
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


def _source(file: str) -> bytes:
    return (resources.files("sparsetrain.csrc") / file).read_bytes()


@functools.cache
def _headers() -> list[str]:
    return sorted(file.name for file in resources.files("sparsetrain.csrc").iterdir() if file.name.endswith(".cuh"))


def compile_source(name: str, defines: Defines, target: str = _HOPPER) -> tuple[bytes, str]:
    """Return the machine code of `name`.cu, and the compiler's report on its registers and memory."""
    nvrtc, switches = _library("nvrtc"), [f"-D{key}={value}" for key, value in defines]
    options = [*_OPTIONS, f"--gpu-architecture={target}", "--ptxas-options=-v", *switches]
    file, headers = f"{name}.cu", ([*map(_source, _headers())], [*map(str.encode, _headers())])
    program = _checked(nvrtc.nvrtcCreateProgram(_source(file), file.encode(), len(_headers()), *headers))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        _checked(nvrtc.nvrtcGetProgramLog(program, log := bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))))
        if int(status):
            raise RuntimeError(f"{file} does not compile:\n{log.decode(errors='replace')}")
        _checked(nvrtc.nvrtcGetCUBIN(program, code := bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(code), log.decode(errors="replace").rstrip("\0")


def _machine_code(name: str, defines: Defines, target: str = _HOPPER) -> bytes:
    def build(folder: Path) -> None:
        (folder / "kernel.cubin").write_bytes(compile_source(name, defines, target)[0])

    sources = [_source(file).decode() for file in (f"{name}.cu", *_headers())]
    key = digest(sources, _OPTIONS, defines, target, compiler_version())
    try:
        return (Cache().folder("kernels", key, build) / "kernel.cubin").read_bytes()
    except OSError:  # a home folder that cannot be written costs a second in each process
        return compile_source(name, defines, target)[0]


@functools.cache
def _context(device: int) -> Any:
    """torch's own. A thread of autograd's may not have made it current yet."""
    driver = _library("driver")
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


@functools.lru_cache(maxsize=1024)
def _tensor_map(device: int, address: int, shape: tuple[int, ...], strides: tuple[int, ...], rows: int) -> Any:
    driver = _library("driver")
    _checked(driver.cuCtxSetCurrent(_context(device)))
    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    return _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            3,
            address,
            [wide(size) for size in reversed(shape)],
            [wide(2 * stride) for stride in strides],
            [narrow(64), narrow(rows), narrow(1)],
            [narrow(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def tiles_of(x: Tensor, rows: int) -> Any:
    """For the copy engine: tiles of `rows` × 64 of one or more 16-bit matrices, whose rows start on 16 bytes."""
    shape = (1, *x.shape)[-3:]
    line = x.stride(-2) if shape[1] > 1 else shape[2] + -shape[2] % 8  # a lone row may have any stride
    return _tensor_map(
        x.device.index, x.data_ptr(), shape, (line, x.stride(0) if shape[0] > 1 else line * shape[1]), rows
    )


@functools.cache
def _module(source: str, defines: Defines, device: int) -> Any:
    driver, job = _library("driver"), (source, defines, _target(device))
    status, module = driver.cuModuleLoadData(_machine_code(*job))
    # What the cache holds may be damaged.
    return _checked(driver.cuModuleLoadData(compile_source(*job)[0])) if int(status) else module


@functools.cache
def _function(name: str, defines: Defines, device: int) -> tuple[Any, int]:
    """The kernel, and the number of threads in its launch bounds."""
    driver, (source, _, kernel) = _library("driver"), name.partition(".")
    function = _checked(
        driver.cuModuleGetFunction(_module(source, defines, device), f"{kernel or source}_hopper".encode())
    )
    keys = driver.CUfunction_attribute
    room = shared_limit(device) - _checked(
        driver.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    )
    _checked(driver.cuFuncSetAttribute(function, keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room))
    return function, _checked(driver.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function))


@functools.lru_cache(maxsize=1024)
def _early_launch(blocks: int, threads: int, shared: int, stream: int) -> Any:
    driver = _library("driver")
    config, overlap = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = shared, stream, [overlap], 1
    return config


def launch(
    name: str,
    like: Tensor,
    blocks: int,
    *arguments: Any,
    shared: int = _SHARED_BYTES,
    early: bool = False,
    **switches: int,
) -> None:
    """Run KERNEL_hopper of SOURCE.cu, on the device and for the 16-bit type of `like`.

    `name` is SOURCE.KERNEL, or one name for both. An argument is a tensor, None, an int, or from `tiles_of`.
    `shared` is the dynamic shared memory in bytes. `switches` are defined for the compiler. With `early`, Hopper may
    start the kernel before the last one has ended, so it must call `await_last_kernel`.
    """
    device, defines = like.device.index, (("BF16", int(like.dtype == torch.bfloat16)), *switches.items())
    driver, values = _library("driver"), (ctypes.c_int64 * len(arguments))()
    places, first = (ctypes.c_void_p * len(arguments))(), ctypes.addressof(values)
    for at, argument in enumerate(arguments):
        places[at] = first + 8 * at
        if type(argument) is int:
            values[at] = argument
        elif isinstance(argument, Tensor):
            values[at] = argument.data_ptr()
        elif argument is not None:
            places[at] = argument.getPtr()
    _checked(driver.cuCtxSetCurrent(_context(device)))
    function, threads = _function(name, defines, device)
    stream = torch._C._cuda_getCurrentRawStream(device)  # as Triton does: the public way takes ten times as long
    given = ctypes.addressof(places)
    if early and _target(device) == _HOPPER:
        _checked(driver.cuLaunchKernelEx(_early_launch(blocks, threads, shared, stream), function, given, 0))
    else:
        _checked(driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, given, 0))

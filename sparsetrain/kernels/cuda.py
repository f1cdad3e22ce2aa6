"""Compile the sources in csrc/ with NVRTC, keep the results on disk, and launch them on torch's stream.

Both libraries come with torch's CUDA builds, so no toolkit or host compiler is needed.
"""

import ctypes
import functools
import importlib
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.cache import Cache, digest
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.compat import torch_internals
from sparsetrain.kernels.signatures import in_signature_order, read_source, split_kernel_name

Defines = tuple[tuple[str, int], ...]

GEMM_SHARED_BYTES = (
    4 * 48 + 1
) * 1024  # the four pipeline stages of tiles.cuh, and room to align them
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
        warnings.warn(
            f"Triton's slower kernels run in place of Hopper's own: {why}",
            FallbackWarning,
            stacklevel=2,
        )
    return not why


@functools.cache
def shared_limit(device: torch.device | int) -> int:
    """The most shared memory that a block may ask for, in bytes."""
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@functools.cache
def _headers() -> list[str]:
    return sorted(
        file.name
        for file in resources.files("sparsetrain.csrc").iterdir()
        if file.name.endswith(".cuh")
    )


def compile_source(name: str, defines: Defines, target: str = _HOPPER) -> tuple[bytes, str]:
    """Return the machine code of `name`.cu, and the compiler's report on its registers and memory."""
    nvrtc, switches = _library("nvrtc"), [f"-D{key}={value}" for key, value in defines]
    options = [*_OPTIONS, f"--gpu-architecture={target}", "--ptxas-options=-v", *switches]
    file, headers = f"{name}.cu", ([*map(read_source, _headers())], [*map(str.encode, _headers())])
    program = _checked(
        nvrtc.nvrtcCreateProgram(read_source(file), file.encode(), len(_headers()), *headers)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), [option.encode() for option in options]
        )
        _checked(
            nvrtc.nvrtcGetProgramLog(
                program, log := bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            )
        )
        if int(status):
            raise RuntimeError(f"{file} does not compile:\n{log.decode(errors='replace')}")
        _checked(
            nvrtc.nvrtcGetCUBIN(
                program, code := bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
            )
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(code), log.decode(errors="replace").rstrip("\0")


def _machine_code(name: str, defines: Defines, target: str = _HOPPER) -> bytes:
    def build(folder: Path) -> None:
        (folder / "kernel.cubin").write_bytes(compile_source(name, defines, target)[0])

    sources = [read_source(file).decode() for file in (f"{name}.cu", *_headers())]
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
def _tensor_map(
    device: int, address: int, shape: tuple[int, ...], strides: tuple[int, ...], rows: int
) -> Any:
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


def tensor_map(x: Tensor, rows: int) -> Any:
    """For the copy engine: tiles of `rows` × 64 of one or more 16-bit matrices, whose rows start on 16 bytes."""
    shape = (1, *x.shape)[-3:]
    line = (
        x.stride(-2) if shape[1] > 1 else shape[2] + -shape[2] % 8
    )  # a lone row may have any stride
    return _tensor_map(
        x.device.index,
        x.data_ptr(),
        shape,
        (line, x.stride(0) if shape[0] > 1 else line * shape[1]),
        rows,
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
    driver = _library("driver")
    source, c_name = split_kernel_name(name)
    function = _checked(
        driver.cuModuleGetFunction(_module(source, defines, device), c_name.encode())
    )
    keys = driver.CUfunction_attribute
    room = shared_limit(device) - _checked(
        driver.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    )
    _checked(
        driver.cuFuncSetAttribute(
            function, keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room
        )
    )
    return function, _checked(
        driver.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
    )


@functools.lru_cache(maxsize=1024)
def _pdl_config(blocks: int, threads: int, shared: int, stream: int) -> Any:
    driver = _library("driver")
    config, overlap = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = (
        shared,
        stream,
        [overlap],
        1,
    )
    return config


def launch(
    kernel: str,
    like: Tensor,
    *,
    grid: int,
    arguments: Mapping[str, Any],
    shared_bytes: int = 0,
    defines: Mapping[str, int] | None = None,
    pdl: bool = False,
) -> None:
    """Launch a kernel of csrc/ on torch's current stream. Its launch bounds give the block size.

    Args:
        kernel: `SOURCE.KERNEL` for the function KERNEL_hopper in SOURCE.cu, or one name for both.
        like: Gives the device, and whether the kernel is compiled for bf16 or for fp16.
        grid: The number of thread blocks.
        arguments: By the names in the C signature. Each is a tensor, None for a null pointer, an int, or a
            `tensor_map`.
        shared_bytes: The dynamic shared memory of a block.
        defines: Macros for the compiler. Each combination is compiled once.
        pdl: Use programmatic dependent launch (PDL) on Hopper. The kernel may then start before the previous one has
            ended, so it must wait for that one before it touches global memory that the previous one uses.
    """
    device = like.device.index
    macros = (("BF16", int(like.dtype == torch.bfloat16)), *(defines or {}).items())
    ordered = in_signature_order(kernel, macros, arguments)

    # The driver takes a pointer to each argument, and reads as many bytes there as the kernel declares.
    values = (ctypes.c_int64 * len(ordered))()
    pointers = (ctypes.c_void_p * len(ordered))()
    first_value = ctypes.addressof(values)
    for index, argument in enumerate(ordered):
        pointers[index] = first_value + 8 * index
        if type(argument) is int:
            values[index] = argument
        elif isinstance(argument, Tensor):
            values[index] = argument.data_ptr()
        elif argument is not None:
            pointers[index] = argument.getPtr()
    parameters = ctypes.addressof(pointers)

    driver = _library("driver")
    _checked(driver.cuCtxSetCurrent(_context(device)))
    function, threads = _function(kernel, macros, device)
    stream = torch_internals.current_raw_stream(device)
    if pdl and _target(device) == _HOPPER:
        _checked(
            driver.cuLaunchKernelEx(
                _pdl_config(grid, threads, shared_bytes, stream), function, parameters, 0
            )
        )
    else:
        _checked(
            driver.cuLaunchKernel(
                function, grid, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, 0
            )
        )

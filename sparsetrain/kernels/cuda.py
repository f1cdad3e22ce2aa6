"""Load the kernels of csrc/ through the CUDA driver, and launch them on torch's current stream.

A kernel is compiled by `nvrtc` at its first launch. Everything that a launch needs is cached, since
decoding launches kernels for every token. The driver's bindings come with torch's CUDA builds.
"""

import functools
import warnings
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import round_up
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.compat import torch_internals
from sparsetrain.kernels import nvrtc
from sparsetrain.kernels.nvrtc import HOPPER_TARGET, Defines, check_status
from sparsetrain.kernels.nvrtc import compiler_unsupported_reason as compiler_unsupported_reason
from sparsetrain.kernels.nvrtc import compiler_version as compiler_version
from sparsetrain.kernels.signatures import in_signature_order, signature, split_kernel_name

GEMM_SHARED_BYTES = (4 * 48 + 1) * 1024
"""The dynamic shared memory of tiles.cuh: four pipeline stages of 48 KiB, and room to align."""
TMA_BOX_COLUMNS = 64
"""The width of every TMA box, which is one 128-byte line of the swizzle."""

_HOPPER_CAPABILITY = (9, 0)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Return whether the Hopper kernels can run. If only NVRTC is missing, warn once."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != _HOPPER_CAPABILITY:
        return False
    reason = compiler_unsupported_reason()
    if reason:
        warnings.warn(
            f"Triton's slower kernels run in place of Hopper's own: {reason}",
            FallbackWarning,
            stacklevel=2,
        )
    return not reason


@functools.cache
def shared_limit(device: torch.device | int) -> int:
    """Return the most shared memory that a thread block may ask for, in bytes."""
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


def exclusive_shared_bytes(needed: int, limit: int) -> int:
    """Return the shared memory to ask for, so that a block has its SM to itself.

    Taking over half of the `shared_limit` keeps two blocks that PDL starts early from landing on
    the same SM.
    """
    return max(needed, limit // 2 + 1024)


@functools.cache
def _compile_target(device: int) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return HOPPER_TARGET if (major, minor) == _HOPPER_CAPABILITY else f"sm_{major}{minor}"


@functools.cache
def _driver() -> Any:
    """Import the driver's bindings on first use, since torch's CPU builds come without them."""
    from cuda.bindings import driver

    return driver


@functools.cache
def _primary_context(device: int) -> Any:
    """Return the device's primary context, which is the one that torch uses.

    Callers make it current themselves, because an autograd thread may not have done so yet.
    """
    driver = _driver()
    check_status(driver.cuInit(0))
    handle = check_status(driver.cuDeviceGet(device))
    return check_status(driver.cuDevicePrimaryCtxRetain(handle))


@functools.lru_cache(maxsize=1024)
def _encode_tensor_map(
    device: int,
    address: int,
    shape: tuple[int, ...],
    row_stride: int,
    matrix_stride: int,
    box_rows: int,
) -> Any:
    """Build the TMA descriptor of 16-bit [matrices, rows, columns]. Strides count elements."""
    driver = _driver()
    check_status(driver.cuCtxSetCurrent(_primary_context(device)))
    # The driver lists the dimensions from the innermost on, and takes the outer strides in bytes.
    sizes = [driver.cuuint64_t(size) for size in reversed(shape)]
    byte_strides = [driver.cuuint64_t(2 * stride) for stride in (row_stride, matrix_stride)]
    box = [driver.cuuint32_t(size) for size in (TMA_BOX_COLUMNS, box_rows, 1)]
    element_strides = [driver.cuuint32_t(1)] * 3
    return check_status(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            address,
            sizes,
            byte_strides,
            box,
            element_strides,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def tensor_map(x: Tensor, rows: int) -> Any:
    """Return a TMA descriptor that loads boxes of `rows` × 64 from x, with the 128-byte swizzle.

    Args:
        x: A bf16 or fp16 matrix, or a batch of them. Each row is contiguous, and starts at a
            multiple of 16 bytes.
        rows: The height of a box.
    """
    shape = (1, *x.shape)[-3:]
    matrices, height, width = shape
    # A dimension of size 1 may have any stride in torch, but TMA needs a multiple of 16 bytes.
    row_stride = x.stride(-2) if height > 1 else round_up(width, 8)
    matrix_stride = x.stride(0) if matrices > 1 else row_stride * height
    return _encode_tensor_map(x.device.index, x.data_ptr(), shape, row_stride, matrix_stride, rows)


@functools.cache
def _load_module(source: str, defines: Defines, device: int) -> Any:
    driver = _driver()
    target = _compile_target(device)
    status, module = driver.cuModuleLoadData(nvrtc.cached_cubin(source, defines, target))
    if not int(status):
        return module
    # The cached file may be damaged, so try once more with a fresh cubin.
    cubin, _ = nvrtc.compile_source(source, defines, target)
    return check_status(driver.cuModuleLoadData(cubin))


class _LoadedFunction(NamedTuple):
    """What stays the same from one launch of a kernel to the next."""

    function: Any
    threads: int
    """The number of threads in its launch bounds."""
    context: Any
    supports_pdl: bool
    tensor_maps: list[int]
    """The positions of its parameters that are TMA descriptors."""


@functools.cache
def _load_function(kernel: str, defines: Defines, device: int) -> _LoadedFunction:
    driver = _driver()
    context = _primary_context(device)
    check_status(driver.cuCtxSetCurrent(context))
    attribute = driver.CUfunction_attribute
    source, c_name = split_kernel_name(kernel)
    module = _load_module(source, defines, device)
    function = check_status(driver.cuModuleGetFunction(module, c_name.encode()))

    # A kernel must opt in to more than 48 KiB, so allow it all that its static memory leaves.
    static_bytes = check_status(
        driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    )
    check_status(
        driver.cuFuncSetAttribute(
            function,
            attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            shared_limit(device) - static_bytes,
        )
    )
    threads = check_status(
        driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
    )
    types = [parameter.c_type for parameter in signature(kernel)]
    tensor_maps = [index for index, c_type in enumerate(types) if c_type == "TensorMap"]
    supports_pdl = _compile_target(device) == HOPPER_TARGET
    return _LoadedFunction(function, threads, context, supports_pdl, tensor_maps)


@functools.lru_cache(maxsize=1024)
def _pdl_config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    """Return the launch configuration for a programmatic dependent launch."""
    driver = _driver()
    pdl = driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1

    config = driver.CUlaunchConfig()
    config.gridDimX = blocks
    config.gridDimY = config.gridDimZ = 1
    config.blockDimX = threads
    config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = shared_bytes
    config.hStream = stream
    config.attrs = [pdl]
    config.numAttrs = 1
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
        like: A tensor that gives the device, and whether to compile for bf16 or for fp16.
        grid: The number of thread blocks.
        arguments: The values, by their names in the C signature. Each is a tensor, None for a null
            pointer, an int, or a `tensor_map`.
        shared_bytes: The dynamic shared memory of a thread block.
        defines: Macros for the compiler. Each combination is compiled once.
        pdl: Whether to use programmatic dependent launch (PDL) on Hopper. The kernel may then start
            before the previous one has ended, so it must call `pdl_wait` before it touches global
            memory that the previous one uses.
    """
    device = like.device.index
    macros = (("BF16", int(like.dtype == torch.bfloat16)), *(defines or {}).items())
    ordered = in_signature_order(kernel, macros, arguments)
    function, threads, context, supports_pdl, tensor_maps = _load_function(kernel, macros, device)

    # The driver takes a pointer to each argument, and reads as many bytes there as the kernel
    # declares. So every integer and address fits in an int64.
    for index in tensor_maps:
        ordered[index] = ordered[index].getPtr()
    values = array(
        "q", [0 if v is None else v if type(v) is int else v.data_ptr() for v in ordered]
    )
    first_value, count = values.buffer_info()
    pointers = array("q", range(first_value, first_value + 8 * count, 8))
    for index in tensor_maps:  # A tensor map is passed by value.
        pointers[index] = values[index]
    parameters, _ = pointers.buffer_info()

    driver = _driver()
    check_status(driver.cuCtxSetCurrent(context))
    stream = torch_internals.current_raw_stream(device)
    if pdl and supports_pdl:
        config = _pdl_config(grid, threads, shared_bytes, stream)
        status = driver.cuLaunchKernelEx(config, function, parameters, 0)
    else:
        status = driver.cuLaunchKernel(
            function, grid, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, 0
        )
    check_status(status)

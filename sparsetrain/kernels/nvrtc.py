"""Compile the CUDA sources in csrc/ with NVRTC, and cache the cubins on disk.

NVRTC comes with torch's CUDA builds, so neither a CUDA toolkit nor a host compiler is needed.
"""

import functools
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from sparsetrain.common.cache import Cache, digest

Defines = tuple[tuple[str, int], ...]
"""Preprocessor macros, as (name, value) pairs so that they can be hashed."""

HOPPER_TARGET = "sm_90a"
_OPTIONS = ("--std=c++17", "--generate-line-info")
# From this version on, NVRTC has a cache of its own wherever there is a GPU. A hit gives no log.
_FIRST_CACHING_VERSION = (12, 9)


@functools.cache
def _bindings() -> Any:
    """Import NVRTC's bindings on first use, since torch's CPU builds come without them."""
    from cuda.bindings import nvrtc

    return nvrtc


def check_status(returned: Sequence[Any]) -> Any:
    """Return the results of a call to NVRTC or the CUDA driver, or raise if the call failed.

    Every function of cuda.bindings returns a tuple of its status and then its results. A single
    result is returned by itself.
    """
    if int(returned[0]):
        raise RuntimeError(f"A CUDA call failed with {returned[0].name}.")
    return returned[1] if len(returned) == 2 else returned[1:]


def compiler_version() -> tuple[int, ...]:
    """Return NVRTC's major and minor version."""
    return tuple(check_status(_bindings().nvrtcVersion()))


def compiler_unsupported_reason() -> str | None:
    """Return the reason why NVRTC cannot be loaded, or None if it can."""
    try:
        compiler_version()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


def read_source(file_name: str) -> bytes:
    """Return the contents of a file in csrc/."""
    return (resources.files("sparsetrain.csrc") / file_name).read_bytes()


@functools.cache
def _header_names() -> list[str]:
    files = resources.files("sparsetrain.csrc").iterdir()
    return sorted(file.name for file in files if file.name.endswith(".cuh"))


def compile_source(source: str, defines: Defines, target: str = HOPPER_TARGET) -> tuple[bytes, str]:
    """Compile one source, without using our cache or NVRTC's.

    Args:
        source: The name of a file in csrc/, without its ".cu".
        defines: The macros to compile it with.
        target: The GPU architecture, such as "sm_86".

    Returns:
        The cubin, and the compiler's log, which reports each kernel's registers and memory.
    """
    nvrtc = _bindings()
    file_name = f"{source}.cu"
    options = [
        *_OPTIONS,
        f"--gpu-architecture={target}",
        "--ptxas-options=-v",
        *(f"-D{name}={value}" for name, value in defines),
    ]
    if compiler_version() >= _FIRST_CACHING_VERSION:
        options.append("--no-cache")
    # The sources may include any header of csrc/, and nothing else.
    headers = _header_names()
    program = check_status(
        nvrtc.nvrtcCreateProgram(
            read_source(file_name),
            file_name.encode(),
            len(headers),
            [read_source(header) for header in headers],
            [header.encode() for header in headers],
        )
    )
    try:
        encoded_options = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), encoded_options)
        log = bytearray(check_status(nvrtc.nvrtcGetProgramLogSize(program)))
        check_status(nvrtc.nvrtcGetProgramLog(program, log))
        if int(status):
            raise RuntimeError(f"{file_name} does not compile:\n{log.decode(errors='replace')}")
        cubin = bytearray(check_status(nvrtc.nvrtcGetCUBINSize(program)))
        check_status(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin), log.decode(errors="replace").rstrip("\0")


def cached_cubin(source: str, defines: Defines, target: str = HOPPER_TARGET) -> bytes:
    """Return the cubin of `compile_source` from the cache folder, compiling it if it is missing."""

    def build(folder: Path) -> None:
        (folder / "kernel.cubin").write_bytes(compile_source(source, defines, target)[0])

    texts = [read_source(file_name).decode() for file_name in (f"{source}.cu", *_header_names())]
    key = digest(texts, _OPTIONS, defines, target, compiler_version())
    try:
        return (Cache().folder("kernels", key, build) / "kernel.cubin").read_bytes()
    except OSError:
        # Without a writable cache folder, each process compiles for itself, in about a second.
        return compile_source(source, defines, target)[0]

"""Make llm-compressor and GPTQModel sum their Hessians with `ops.gram`.

Each adapter replaces one internal function of the other tool, after checking that the function is
still the one that we know. Both functions see the activations before they are cast to fp32, so bf16
and fp16 inputs reach the fast kernel. This module must import without `transformers`.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain import ops
from sparsetrain.common.errors import UserError
from sparsetrain.ops.dtypes import is_plain_tensor

_TESTED_VERSIONS = {"llmcompressor": "0.15.0", "gptqmodel": "7.6.0"}
_PATCHED_MARKER = "_uses_sparsetrain_gram"  # Our replacement functions have this attribute.


def _cannot_patch_error(package: str, problem: str) -> UserError:
    return UserError(
        f"Cannot patch {package}: {problem}. "
        f"This version works: pip install {package}=={_TESTED_VERSIONS[package]}"
    )


def _find_function(module_name: str, name: str, *signatures: str) -> tuple[Any, Callable[..., Any]]:
    """Return the module or class that holds another tool's function, and that function.

    `name` may be dotted, as in "Class.method". The function's parameters, joined by commas, must be
    one of `signatures`.
    """
    package = module_name.partition(".")[0]
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise _cannot_patch_error(package, "it is not installed") from error
        raise _cannot_patch_error(package, f"{module_name} does not load ({error})") from error

    class_name, _, function_name = name.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    function = getattr(owner, function_name, None)
    if not callable(function):
        raise _cannot_patch_error(package, f"{module_name} has no {name}")
    signature = ", ".join(inspect.signature(function).parameters)
    if signature not in signatures:
        raise _cannot_patch_error(package, f"{name} takes ({signature}), not ({signatures[0]})")
    return owner, function


def _gram_sums_in_fp32(x: Tensor) -> bool:
    """Return whether `ops.gram` takes `x` and sums in fp32, as the other tools do."""
    return is_plain_tensor(x) and x.dtype in (torch.bfloat16, torch.float16, torch.float32)


def _adds_twice_xtx(accumulate: Callable[..., Any]) -> bool:
    """Return whether llm-compressor's `accumulate` adds 2·XᵀX and counts sequences.

    Releases that keep a running mean have the same signature, so only a trial call can tell.
    """
    with torch.device("cpu"):
        x = torch.ones(2, 3, 4, dtype=torch.float32)
        hessian = torch.ones(4, 4, dtype=torch.float32)
        hessian, count = accumulate(x, nn.Linear(4, 4, device="meta"), hessian, torch.ones(()))
    # Starting from 1, the two sequences of three tokens make a count of 3, and 1 + 2 × 6 = 13.
    return bool(count == 3 and (hessian - 13).abs().max() < 0.1)


def patch_llm_compressor() -> None:
    """Make llm-compressor's `GPTQModifier` use `ops.gram` for Linear and Conv1D layers.

    The patch lasts for this process. It raises a `UserError` if the tool's internals have changed.
    """
    from transformers.pytorch_utils import Conv1D

    # The function is defined elsewhere, but this module calls it through its own reference.
    owner, original = _find_function(
        "llmcompressor.modifiers.gptq.base",
        "accumulate_hessian",
        "inp, module, hessian, num_samples",
        "inp, module, H, num_samples",
    )
    if hasattr(original, _PATCHED_MARKER):
        return
    if not _adds_twice_xtx(original):
        raise _cannot_patch_error(
            "llmcompressor", "accumulate_hessian scales or counts in another way"
        )

    @functools.wraps(original)
    def accumulate_hessian(
        inp: Tensor, module: nn.Module, hessian: Tensor, num_samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_supported = (
            isinstance(module, nn.Linear | Conv1D)
            and _gram_sums_in_fp32(inp)
            and inp.dim() >= 2
            and hessian.dtype == torch.float32
            and inp.shape[-1] == len(hessian)
        )
        if not is_supported:
            return original(inp, module, hessian, num_samples)
        x = inp.to(hessian.device).flatten(0, -2)
        # H + 2·XᵀX is computed as 2·(H / 2 + XᵀX). Halving and doubling are exact and need no
        # second matrix, whereas scaling x by √2 would round it.
        hessian.mul_(0.5)
        try:
            ops.gram(x, hessian)
        finally:
            hessian.mul_(2)
        num_samples += len(inp) if inp.dim() > 2 else 1
        return hessian, num_samples

    setattr(accumulate_hessian, _PATCHED_MARKER, True)
    owner.accumulate_hessian = accumulate_hessian


def patch_gptqmodel() -> None:
    """Make GPTQModel's GPTQ use `ops.gram`. It still reshapes, masks, counts and sums by itself.

    The patch lasts for this process. It raises a `UserError` if the tool's internals have changed.
    """
    module_name = "gptqmodel.quantization.gptq"
    owner, original = _find_function(module_name, "GPTQ.compute_hessian_xtx", "self, matrix")
    if hasattr(original, _PATCHED_MARKER):
        return
    # The replacement calls this method, so it is checked too.
    _find_function(module_name, "GPTQ.preferred_staging_dtype", "self, input_dtype, device")
    # Other threads and streams read the result. Releases that record no event for them to wait on
    # expect it to be finished when the call returns.
    needs_host_sync = not hasattr(owner, "_record_partial_ready")

    @functools.wraps(original)
    def compute_hessian_xtx(self: Any, matrix: Tensor) -> Tensor:
        staging_dtype = self.preferred_staging_dtype(matrix.dtype, matrix.device)
        rounds_input = staging_dtype not in (matrix.dtype, torch.float32)
        if rounds_input or not _gram_sums_in_fp32(matrix):
            return original(self, matrix)
        xtx = ops.gram(matrix)
        if needs_host_sync and xtx.device.type != "cpu":
            torch.accelerator.synchronize(xtx.device)
        return xtx

    setattr(compute_hessian_xtx, _PATCHED_MARKER, True)
    owner.compute_hessian_xtx = compute_hessian_xtx

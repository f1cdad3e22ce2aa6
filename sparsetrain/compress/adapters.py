"""Make other quantizers sum their Hessians with `ops.gram`.

Both plug-in points are internals, and both see the activations before they are widened to fp32.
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
from sparsetrain.ops.dtypes import is_plain

_TRIED = {"llmcompressor": "0.15.0", "gptqmodel": "7.6.0"}
_MARK = "_uses_sparsetrain_gram"


def _unsupported(package: str, problem: str) -> UserError:
    return UserError(
        f"Cannot patch {package}: {problem}. This version works: pip install {package}=={_TRIED[package]}"
    )


def _plug_in_point(module: str, name: str, *signatures: str) -> tuple[Any, Callable[..., Any]]:
    """The function called `name`, after the module or class that holds it."""
    package = module.partition(".")[0]
    try:
        found: Any = importlib.import_module(module)
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == package
        raise _unsupported(
            package, "it is not installed" if missing else f"{module} does not load ({error})"
        ) from error
    for part in name.split("."):
        owner, found = found, getattr(found, part, None)
    if not callable(found):
        raise _unsupported(package, f"{module} has no {name}")
    signature = ", ".join(inspect.signature(found).parameters)
    if signature not in signatures:
        raise _unsupported(package, f"{name} takes ({signature}), not ({signatures[0]})")
    return owner, found


def _sums_in_fp32(x: Tensor) -> bool:
    return is_plain(x) and x.dtype in (torch.bfloat16, torch.float16, torch.float32)


def _adds_twice_xtx(accumulate: Callable[..., Any]) -> bool:
    """Whether it adds 2·XᵀX and counts sequences. Releases with a running mean have the same signature."""
    with torch.device("cpu"):
        x, hessian = torch.ones(2, 3, 4, dtype=torch.float32), torch.ones(4, 4, dtype=torch.float32)
        hessian, count = accumulate(x, nn.Linear(4, 4, device="meta"), hessian, torch.ones(()))
    return bool(count == 3 and (hessian - 13).abs().max() < 0.1)


def patch_llm_compressor() -> None:
    """Make llm-compressor's `GPTQModifier` use `ops.gram` for Linear and Conv1D layers, in this process."""
    from transformers.pytorch_utils import Conv1D

    owner, original = _plug_in_point(
        "llmcompressor.modifiers.gptq.base",  # which holds its own reference to the function
        "accumulate_hessian",
        "inp, module, hessian, num_samples",
        "inp, module, H, num_samples",
    )
    if hasattr(original, _MARK):
        return
    if not _adds_twice_xtx(original):
        raise _unsupported("llmcompressor", "accumulate_hessian scales or counts in another way")

    @functools.wraps(original)
    def accumulate(
        inp: Tensor, module: nn.Module, hessian: Tensor, num_samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        covered = isinstance(module, nn.Linear | Conv1D) and _sums_in_fp32(inp) and inp.dim() >= 2
        if not (covered and hessian.dtype == torch.float32 and inp.shape[-1] == len(hessian)):
            return original(inp, module, hessian, num_samples)
        x = inp.to(hessian.device).flatten(0, -2)
        # Halving and doubling are exact and need no second matrix. Scaling x by √2 would round it.
        hessian.mul_(0.5)
        try:
            ops.gram(x, hessian)
        finally:
            hessian.mul_(2)
        num_samples += len(inp) if inp.dim() > 2 else 1
        return hessian, num_samples

    setattr(accumulate, _MARK, True)
    owner.accumulate_hessian = accumulate


def patch_gptqmodel() -> None:
    """Make GPTQModel's GPTQ use `ops.gram`, in this process. It still reshapes, masks, counts and sums by itself."""
    module = "gptqmodel.quantization.gptq"
    owner, original = _plug_in_point(module, "GPTQ.compute_hessian_xtx", "self, matrix")
    if hasattr(original, _MARK):
        return
    _plug_in_point(module, "GPTQ.preferred_staging_dtype", "self, input_dtype, device")
    # Other threads and streams read the result. Releases that record no event for them expect it finished.
    waits = not hasattr(owner, "_record_partial_ready")

    @functools.wraps(original)
    def compute(self: Any, matrix: Tensor) -> Tensor:
        rounds = self.preferred_staging_dtype(matrix.dtype, matrix.device) not in (
            matrix.dtype,
            torch.float32,
        )
        if rounds or not _sums_in_fp32(matrix):
            return original(self, matrix)
        xtx = ops.gram(matrix)
        if waits and xtx.device.type != "cpu":
            torch.accelerator.synchronize(xtx.device)
        return xtx

    setattr(compute, _MARK, True)
    owner.compute_hessian_xtx = compute

"""The private parts of PyTorch that we use.

Each is looked up when it is called, so a name that moves breaks only the feature that needs it.
The `torch._foreach_*` ops are not here, because PyTorch documents them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

FSDP_MARKS = ("_is_flat_param", "_fsdp_flattened")
"""The attributes that FSDP sets on its flat parameters, and on those that it has flattened."""


def current_raw_stream(device_index: int) -> int:
    """Return the current CUDA stream's handle. The public call takes ten times as long."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def fp32_matmul_precision() -> str:
    """Return `torch.backends.cuda.matmul.fp32_precision` without its slow Python wrappers."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul")


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def in_functorch_transform() -> bool:
    """Return whether the caller runs under `vmap`, `grad` or another `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


def in_dispatch_mode() -> bool:
    """Return whether a mode watches the operators, as under `make_fx` or `FakeTensorMode`."""
    return _python_dispatch.is_in_torch_dispatch_mode()


def in_forward_ad() -> bool:
    """Return whether the caller runs inside `forward_ad.dual_level`, as it does under `jvp`."""
    return forward_ad._current_level >= 0


def has_saved_tensors_hooks() -> bool:
    """Return whether saved-tensor hooks are active, as they are under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def call_after_backward(callback: Callable[[], object]) -> None:
    """Run `callback` when the backward pass that is now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def version_counter(tensor: Tensor) -> int:
    """Return the counter that each in-place write to `tensor` increments."""
    return tensor._version


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply `function` to each tensor in nested tuples, lists and dicts."""
    return _pytree.tree_map_only(Tensor, function, tree)


def intercept_in_place_ops(handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Return a context in which `handler(op, target, *args, **kwargs)` runs each in-place op."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class InPlaceOpsMode(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            first = op._schema.arguments[0].alias_info if args else None
            if first is not None and first.is_write and isinstance(args[0], Tensor):
                return handler(op, *args, **(kwargs or {}))
            return op(*args, **(kwargs or {}))

    return InPlaceOpsMode()


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def share_forward_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the forward hooks of `source`, so that their handles can still remove them."""
    for name, table in vars(source).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            setattr(target, name, table)


def submodule_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return a module's own dict of children. `named_children` would drop duplicates and None."""
    return module._modules


def set_submodule_table(module: nn.Module, table: dict[str, nn.Module | None]) -> None:
    """Give a shallow copy of a module its own children, which it would otherwise share."""
    module._modules = table


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but it does not import Dynamo, which takes seconds."""
    return torch._disable_dynamo(function)


def dynamo_options(**options: Any) -> AbstractContextManager[Any]:
    """Change Dynamo's config inside a `with` block."""
    return torch._dynamo.config.patch(**options)


def start_inductor_workers() -> None:
    """Start the processes that compile Triton kernels, as the first compilation otherwise would."""
    from torch._inductor.async_compile import maybe_warm_pool

    maybe_warm_pool()


def mark_length_unknown(tensor: Tensor) -> None:
    """Keep `torch.compile` from specializing on `len(tensor)`, even where that is 0 or 1."""
    torch._dynamo.decorators.mark_unbacked(tensor, 0)


def is_sharded(parameter: Tensor) -> bool:
    """Return whether the parameter is a DTensor, or is managed by FSDP."""
    return any(hasattr(parameter, name) for name in ("device_mesh", *FSDP_MARKS))


def set_gradient_divisor(optimizer: torch.optim.Optimizer, divisor: Tensor) -> None:
    """Make a fused optimizer divide each gradient as it reads it, as `GradScaler` does."""
    optimizer.grad_scale = divisor  # type: ignore[attr-defined]


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two int8 matrices into an int32 result."""
    return torch._int_mm(a, b)


def fp8_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    fast_accumulation: bool = False,
) -> Tensor:
    """Multiply a row-major FP8 matrix by a column-major one, and then by both scales."""
    return torch._scaled_mm(
        a, b, scale_a, scale_b, out_dtype=out_dtype, use_fast_accum=fast_accumulation
    )


def int4_matmul(words: Tensor, scales: Tensor) -> Callable[[Tensor], Tensor]:
    """Return PyTorch's CUDA matmul of a bf16 x with the tensors of a symmetric 4-bit weight."""
    pairs = words.view(torch.uint8)
    tiled = torch._convert_weight_to_int4pack((pairs << 4) | (pairs >> 4), 8)  # High code first.
    scales_and_offsets = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16()
    scales_and_offsets = scales_and_offsets.contiguous()
    group_size = 8 * words.shape[1] // scales.shape[1]
    return lambda x: torch._weight_int4pack_mm(x, tiled, group_size, scales_and_offsets)


def tuned_2_4_matmul(weight: Tensor, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Compress a 2:4 `weight` for cuSPARSELt, and find the fastest algorithm for `x @ weight.T`.

    Returns the compressed weight, and a function that computes the GEMM from it or a copy of it.
    """
    compressed = torch._cslt_compress(weight)
    *algorithm, _ = torch._C._cusparselt.mm_search(compressed, x.T, None, None, None, False)  # type: ignore[attr-defined]

    def matmul(copy: Tensor) -> Tensor:
        return torch._cslt_sparse_mm(copy, x.T, None, None, None, False, *algorithm).T

    return compressed, matmul

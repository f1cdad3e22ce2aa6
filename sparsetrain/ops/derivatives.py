"""Tell when an op is asked for a derivative that its kernels cannot give.

A custom operator is opaque to autograd. Its forward-mode tangent would be zero, and so would the
derivative of a gradient that it computed, both without any error. `once_differentiable` does not
help: it fails only if the incoming gradient requires a gradient itself. So an op asks here, and
then either runs plain PyTorch ops or raises.
"""

import warnings

import torch

from sparsetrain.common.errors import FallbackWarning, UserError
from sparsetrain.compat import torch_internals


def in_transform() -> bool:
    """Return whether forward-mode AD or a `torch.func` transform is active."""
    return torch_internals.in_forward_ad() or torch_internals.in_functorch_transform()


def transform_needs_plain_ops(op_name: str) -> bool:
    """Return `in_transform()`, and warn if it is true."""
    if not in_transform():
        return False
    _warn(op_name, "under forward-mode AD and torch.func transforms")
    return True


def backward_needs_plain_ops(op_name: str) -> bool:
    """In a `backward` method, return whether it runs with `create_graph=True`, and warn if so."""
    if not _is_creating_graph():
        return False
    _warn(op_name, "in a backward pass with create_graph=True")
    return True


def refuse_second_derivative(op_name: str) -> None:
    """In a `backward` method, raise if it runs with `create_graph=True`."""
    if _is_creating_graph():
        raise UserError(f"{op_name} has no second derivative, so it refuses create_graph=True.")


def _is_creating_graph() -> bool:
    # A compiled graph has no second derivative anyway, and says so itself.
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _warn(op_name: str, when: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"{op_name} runs dense PyTorch ops {when}.", FallbackWarning, stacklevel=1)

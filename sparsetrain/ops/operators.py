"""Registration of custom operators, which `torch.compile` calls without tracing into them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from sparsetrain.compat import torch_internals

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("sparsetrain", "FRAGMENT")


def custom_operator(
    name: str, fake: Callable[..., Any], *mutated: str
) -> Callable[[_Function], _Function]:
    """Return a decorator that registers a function as `torch.ops.sparsetrain.<name>`.

    This is `torch.library.custom_op` without its wrappers, which take the host longer than a kernel
    launch. The operator therefore has no autograd: call it from an `autograd.Function`, or where no
    gradient is needed.

    Args:
        name: The operator's name.
        fake: A function of the same arguments that only allocates the results, for tracing.
        mutated: The names of the arguments that the operator changes in place.
    """

    def register(function: _Function) -> _Function:
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutated))
        _library.impl(name, torch_internals.without_dynamo(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"sparsetrain::{name}", fake, lib=_library)
        return cast(_Function, getattr(torch.ops.sparsetrain, name).default)

    return register

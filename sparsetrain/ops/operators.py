"""Operators that `torch.compile` leaves opaque."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from sparsetrain.compat import torch_internals

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("sparsetrain", "FRAGMENT")


def operator(
    name: str, fake: Callable[..., Any], *mutated: str
) -> Callable[[_Function], _Function]:
    """Like `torch.library.custom_op`, without its wrappers, which take the host longer than a launch.

    So it has no autograd: call it from an `autograd.Function`, or where no gradient is wanted.
    """

    def register(function: _Function) -> _Function:
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutated))
        _library.impl(name, torch_internals.without_dynamo(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"sparsetrain::{name}", fake, lib=_library)
        return cast(_Function, getattr(torch.ops.sparsetrain, name).default)

    return register

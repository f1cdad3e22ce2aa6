"""Registration of custom operators, which `torch.compile` calls without tracing into them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from sparsetrain.compat import torch_internals

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("sparsetrain", "FRAGMENT")


def custom_operator(
    name: str, fake: Callable[..., Any], mutated: str | None = None
) -> Callable[[_Function], _Function]:
    """Return a decorator that registers a function as `torch.ops.sparsetrain.<name>`.

    This is `torch.library.custom_op` without its wrappers, which take the host longer than a kernel
    launch. The operator therefore has no autograd: call it from an `autograd.Function`, or where no
    gradient is needed.

    Args:
        name: The operator's name.
        fake: A function of the same arguments that only allocates the results, for tracing.
        mutated: The name of an optional argument that the operator changes in place. Such an
            operator takes its arguments by position.
    """

    def define(name: str, function: Callable[..., Any], mutates_args: list[str]) -> Any:
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates_args))
        _library.impl(name, torch_internals.without_dynamo(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"sparsetrain::{name}", fake, lib=_library)
        return getattr(torch.ops.sparsetrain, name).default

    def register(function: _Function) -> _Function:
        if mutated is None:
            return cast(_Function, define(name, function, []))

        # Inductor fails on a mutable operator that is given nothing to change. Such a call goes to
        # a second operator.
        mutable = define(name, function, [mutated])
        functional = define(f"{name}_without_{mutated}", function, [])
        position = list(inspect.signature(function).parameters).index(mutated)

        def call(*args: Any) -> Any:
            return (functional if args[position] is None else mutable)(*args)

        return cast(_Function, call)

    return register

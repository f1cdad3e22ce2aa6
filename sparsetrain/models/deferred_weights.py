"""Build a model without allocating its matrices, and then produce them one at a time.

ZeRO-3 can then shard each matrix before the next exists, so the model never has to fit one device.

A seed must still give the weights of a model that is built whole. Those come from one stream of
random numbers, from which the layers' constructors draw first, and `transformers` again afterwards.
So the model is built as usual, but with its matrices on the meta device. Each write to one of them
is recorded with the generator's state, and a random write also runs on a scratch tensor, which
advances the generator as far as it would have gone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D

from sparsetrain.compat import torch_internals

# These layers create their weight with `torch.empty`, so its recorded writes say all about it.
_DEFERRED_LAYERS = (nn.Linear, nn.Embedding, Conv1D)


class _Write(NamedTuple):
    """An in-place op on a matrix, or on a view of it."""

    op: Callable[..., Any]
    view: Tensor
    """The op's target, on the meta device."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rng_state: Tensor | None
    """The state of the device's generator before the op, if the op is random."""


class DeferredWeights:
    """The matrices of one model, each of which `materialize` produces when it is asked for.

    Until then a matrix is a placeholder. That has the right shape and device, so an optimizer can
    be built on it, but all its elements are one NaN.

    Args:
        device: The device that the model is built on.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sources: dict[Tensor, Callable[[], Tensor]] = {}  # by placeholder

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Defer the weights of the Linear and embedding layers that the `with` block creates."""
        layers: list[Any] = []
        writes: dict[torch.UntypedStorage, list[_Write]] = {}

        def move_to_meta(layer: nn.Module, name: str, weight: Tensor) -> Any:
            # A weight that is on the meta device already is being tied to a second layer.
            if name != "weight" or not isinstance(layer, _DEFERRED_LAYERS) or weight.is_meta:
                return None
            meta_weight = nn.Parameter(torch.empty_like(weight, device="meta"))
            layers.append(layer)
            writes[meta_weight.untyped_storage()] = []
            return meta_weight

        def record(op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
            if target.untyped_storage() not in writes:
                return op(target, *args, **kwargs)
            rng_state = None
            if torch.Tag.nondeterministic_seeded in op.tags:
                rng_state = self._rng_state()
                scratch = torch.empty_like(target, device=self._device)
                op(scratch, *args, **kwargs)
            writes[target.untyped_storage()].append(_Write(op, target, args, kwargs, rng_state))
            return target

        with (
            register_module_parameter_registration_hook(move_to_meta),
            torch_internals.intercept_in_place_ops(record),
        ):
            yield

        placeholders = {}
        for weight in dict.fromkeys(layer.weight for layer in layers):
            nan = torch.full((), torch.nan, dtype=weight.dtype, device=self._device)
            placeholders[weight] = nn.Parameter(nan.expand(weight.shape))
            replay = functools.partial(self._replay, weight, writes[weight.untyped_storage()])
            self._sources[placeholders[weight]] = replay
        for layer in layers:
            layer.weight = placeholders[layer.weight]

    def _rng_state(self) -> Tensor:
        if self._device.type == "cuda":
            return torch.cuda.get_rng_state(self._device)
        return torch.get_rng_state()

    def _replay(self, meta_weight: Tensor, writes: list[_Write]) -> Tensor:
        """Return the result of a matrix's writes, and leave the device's generator alone."""
        weight = torch.empty_like(meta_weight, device=self._device)
        for op, view, args, kwargs, rng_state in writes:
            if rng_state is not None:
                kwargs = kwargs | {"generator": torch.Generator(self._device).set_state(rng_state)}
            op(weight.as_strided(view.shape, view.stride(), view.storage_offset()), *args, **kwargs)
        return weight

    def load_state_dict(self, model: nn.Module, state: Mapping[str, Tensor]) -> None:
        """Load `state` into `model`. Its matrices stay where they are until they are asked for."""
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        assert shapes == {name: tensor.shape for name, tensor in state.items()}
        others = dict(state)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter in self._sources:
                self._sources[parameter] = functools.partial(self._copy, others.pop(name))
        model.load_state_dict(others, strict=False)

    def _copy(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, copy=True, memory_format=torch.contiguous_format)

    def materialize(self, parameter: Tensor, dtype: torch.dtype) -> None:
        """Give any parameter of the model its values, in `dtype`."""
        source = self._sources.pop(parameter, None)
        parameter.data = (parameter.data if source is None else source()).to(dtype)

"""Batches on their way through a model, one block at a time.

The model's own forward pass runs for each block, so every block gets the very masks and tables that it
expects. The blocks before it only hand back what the last of them computed, and the pass ends after it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.compat import torch_internals
from sparsetrain.inference.logits import summed_loss
from sparsetrain.models.streamed import StreamedModel

_GPU_SHARE = 0.15  # activations that need more of a GPU wait on the host


class Enough(Exception):
    """Ends a forward pass early."""


def _stop(*_: object) -> None:
    raise Enough


def _copied(value: Any, device: torch.device, copy: bool) -> Any:
    return torch_internals.map_tensors(lambda tensor: tensor.to(device, copy=copy), value)


def _without_attention(output: Any) -> Any:
    """Some blocks also return their attention weights, which are far larger than the rest, and which nothing reads."""
    if type(output) is not tuple:
        return output
    square = (output[0].shape[-2],) * 2
    return output[0], *(
        None if isinstance(x, Tensor) and x.shape[2:] == square else x for x in output[1:]
    )


class Activations:
    def __init__(self, model: StreamedModel, batches: Sequence[Tensor]) -> None:
        self._model, self._batches, self._depth = model, batches, 0
        self._outputs: list[Any] = [None] * len(batches)
        self._shared: list[dict[str, Any]] = [
            {} for _ in batches
        ]  # mappings in which blocks leave things for others
        tokens = sum(batch.numel() for batch in batches)
        size = tokens * model.module.get_input_embeddings().weight.shape[-1] * model.dtype.itemsize
        fits = (
            model.device.type == "cuda"
            and size < _GPU_SHARE * torch.cuda.mem_get_info(model.device)[1]
        )
        self._home = model.device if fits else torch.device("cpu")

    @contextlib.contextmanager
    def _replacing(self, forwards: Sequence[Callable[..., Any]]) -> Iterator[None]:
        blocks = list(self._model.blocks[: len(forwards)])
        for block, forward in zip(blocks, forwards, strict=True):
            block.forward = forward  # type: ignore[method-assign]
        try:
            with torch.no_grad():
                yield
        finally:
            for block in blocks:
                vars(block).pop("forward", None)

    def _replay(self, batch: int) -> Callable[..., Any]:
        output = _copied(
            self._outputs[batch], self._model.device, copy=True
        )  # a block may write into its input
        return lambda *_, **__: output

    def _forward(self, batch: int) -> None:
        # Python 3.12's contextlib.suppress would keep the pass's tensors until the next garbage collection.
        try:  # noqa: SIM105
            self._model.module(
                input_ids=self._batches[batch].to(self._model.device), use_cache=False
            )
        except Enough:
            pass

    def run(
        self,
        watcher: Any = None,
        *,
        advance: bool = True,
        on_batch: Callable[[float], None] = lambda share: None,
    ) -> None:
        """Run the next block, which must be loaded, inside the context `watcher`."""
        forward = self._model.blocks[self._depth].forward

        def run_block(batch: int, *args: Any, **kwargs: Any) -> None:
            shared = {
                key: value for key, value in kwargs.items() if isinstance(value, MutableMapping)
            }
            for key, mapping in shared.items():
                mapping.update(
                    _copied(self._shared[batch].get(key, {}), self._model.device, copy=False)
                )
            with watcher or contextlib.nullcontext():
                output = forward(*args, **kwargs)
            if advance:
                self._outputs[batch] = _copied(_without_attention(output), self._home, copy=False)
                self._shared[batch] |= {
                    key: _copied(dict(value), self._home, False) for key, value in shared.items()
                }
            raise Enough

        for batch in range(len(self._batches)):
            with self._replacing(
                [*[self._replay(batch)] * self._depth, functools.partial(run_block, batch)]
            ):
                self._forward(batch)
            on_batch((batch + 1) / len(self._batches))
        self._depth += advance

    def check_order(self) -> None:
        """After the first block: refuse a model that does not call each block once, in their order."""
        if not self._batches:
            return
        order, replay = [], self._replay(0)

        def note(index: int, *_: object, **__: object) -> Any:
            order.append(index)
            return replay()

        head, indices = (
            self._model.module.get_output_embeddings() or self._model.module,
            range(len(self._model.blocks)),
        )
        hook = (
            head.register_forward_hook
            if head is self._model.module
            else head.register_forward_pre_hook
        )
        with self._replacing([functools.partial(note, index) for index in indices]), hook(_stop):
            self._forward(0)
        if order != list(indices):
            kind = type(self._model.module).__name__
            raise UserError(
                f"{kind} does not call each of its blocks once and in order, so they cannot be streamed."
            )

    def summed_loss(self, labels: Sequence[Tensor]) -> float:
        """After the last block: Σ -log p(label)."""
        total, device = 0.0, self._model.device
        for batch, (inputs, wanted) in enumerate(zip(self._batches, labels, strict=True)):
            with self._replacing([self._replay(batch)] * self._depth):
                total += summed_loss(self._model.module, None, inputs.to(device), wanted.to(device))
        return total

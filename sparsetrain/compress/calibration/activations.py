"""Take batches of tokens through a streamed model, one transformer block at a time.

To run a block, we call the whole model's own forward pass, so the block gets exactly the attention
masks and rotary tables that it expects. The blocks before it are replaced by stubs that return the
saved output of the last finished block, and an exception ends the pass right after it.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.compat import torch_internals
from sparsetrain.inference.evaluate import summed_loss
from sparsetrain.models.streamed import StreamedModel

# Activations that need more than this fraction of a GPU's memory are kept on the host.
_MAX_GPU_FRACTION = 0.15

OnProgress = Callable[[float], None]
"""A callback that is given the finished fraction of some work, from 0 to 1."""


def ignore_progress(fraction: float) -> None:
    """Do nothing. This is the `OnProgress` of work that has no progress bar."""


def progress_within(on_progress: OnProgress, start: float, end: float) -> OnProgress:
    """Return the callback for a step that makes up the range `start` to `end` of a larger job."""
    return lambda fraction: on_progress(start + (end - start) * fraction)


def make_batches(sequences: Sequence[Tensor], tokens_per_batch: int) -> list[Tensor]:
    """Stack `sequences` into batches [sequences, tokens], the longest first.

    Only sequences of one length share a batch, so nothing is ever padded.
    """
    batches: list[Tensor] = []
    for length, same_length in itertools.groupby(sorted(sequences, key=len, reverse=True), len):
        batches += torch.stack(list(same_length)).split(max(tokens_per_batch // length, 1))
    return batches


class StopForward(Exception):
    """Raised inside a model's forward pass to end it early."""


def _stop_forward(*_: object) -> None:
    raise StopForward


def _move_tensors(value: Any, device: torch.device, *, copy: bool = False) -> Any:
    """Return the nested `value` with all its tensors on `device`."""
    return torch_internals.map_tensors(lambda tensor: tensor.to(device, copy=copy), value)


def _drop_attention_weights(output: Any) -> Any:
    """Return a block's output with None in place of any attention weights.

    Some blocks return these, [batch, heads, tokens, tokens]. They are far larger than the hidden
    states, and nothing reads them.
    """
    if type(output) is not tuple:
        return output
    hidden_states, *extras = output
    tokens = hidden_states.shape[-2]
    kept = [
        None if isinstance(extra, Tensor) and extra.shape[2:] == (tokens, tokens) else extra
        for extra in extras
    ]
    return (hidden_states, *kept)


def _choose_storage_device(model: StreamedModel, batches: Sequence[Tensor]) -> torch.device:
    """Return the device on which the activations of `batches` wait between blocks."""
    if model.device.type == "cuda":
        tokens = sum(batch.numel() for batch in batches)
        hidden_size = model.module.get_input_embeddings().weight.shape[-1]
        _, gpu_bytes = torch.cuda.mem_get_info(model.device)
        if tokens * hidden_size * model.dtype.itemsize < _MAX_GPU_FRACTION * gpu_bytes:
            return model.device
    return torch.device("cpu")


class StreamedActivations:
    """The activations of some batches of token ids, as far as they have come through a model.

    The "next block" is the first transformer block that the batches have not yet passed.
    """

    def __init__(self, model: StreamedModel, batches: Sequence[Tensor]) -> None:
        self._model = model
        self._batches = batches
        self._storage_device = _choose_storage_device(model, batches)
        self._next_block = 0
        # For each batch, the output of the last finished block.
        self._outputs: list[Any] = [None] * len(batches)
        # Some models hand each block a mapping in which it leaves tensors for later blocks.
        # For each batch, this holds the contents of those mappings by the argument's name.
        self._shared_state: list[dict[str, Any]] = [{} for _ in batches]

    def __len__(self) -> int:
        """Return the number of batches."""
        return len(self._batches)

    def run_next_block(
        self,
        observer: contextlib.AbstractContextManager[Any] | None = None,
        *,
        advance: bool = True,
        on_progress: OnProgress = ignore_progress,
    ) -> None:
        """Run every batch through the next block, whose weights must be loaded.

        Args:
            observer: A context that is entered around each call of the block.
            advance: Whether to keep the outputs, so that the following block becomes the next.
            on_progress: Is called after each batch.
        """
        for batch in range(len(self)):
            self.run_batch(batch, observer, keep_output=advance)
            on_progress((batch + 1) / len(self))
        if advance:
            self.finish_block()

    def run_batch(
        self,
        batch: int,
        observer: contextlib.AbstractContextManager[Any] | None,
        *,
        keep_output: bool,
    ) -> None:
        """Run one batch through the next block. If all keep their output, call `finish_block`."""
        real_forward = self._model.blocks[self._next_block].forward

        def run_and_stop(*args: Any, **kwargs: Any) -> None:
            mappings = {
                name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)
            }
            saved_state = self._shared_state[batch]
            for name, mapping in mappings.items():
                mapping.update(_move_tensors(saved_state.get(name, {}), self._model.device))
            with observer or contextlib.nullcontext():
                output = real_forward(*args, **kwargs)
            if keep_output:
                output = _drop_attention_weights(output)
                self._outputs[batch] = _move_tensors(output, self._storage_device)
                for name, mapping in mappings.items():
                    saved_state[name] = _move_tensors(dict(mapping), self._storage_device)
            raise StopForward

        with self._patch_blocks([*self._stub_finished_blocks(batch), run_and_stop]):
            self._call_model(batch)

    def finish_block(self) -> None:
        """Make the following block the next."""
        self._next_block += 1

    def check_block_order(self) -> None:
        """Refuse a model that does not call each of its blocks once and in order.

        Call it after the first block, whose output stands in for that of every block.
        """
        if not self._batches:
            return
        module = self._model.module
        stub = self._make_stub(0)
        called: list[int] = []

        def record_call(block: int, *_: object, **__: object) -> Any:
            called.append(block)
            return stub()

        # The logits are not needed, so the pass ends before the head if the model has one.
        head = module.get_output_embeddings() or module
        if head is module:
            register_stop = module.register_forward_hook
        else:
            register_stop = head.register_forward_pre_hook

        blocks = list(range(len(self._model.blocks)))
        recorders = [functools.partial(record_call, block) for block in blocks]
        with self._patch_blocks(recorders), register_stop(_stop_forward):
            self._call_model(0)
        if called != blocks:
            raise UserError(
                f"{type(module).__name__} does not call each of its blocks once and in order, "
                "so they cannot be streamed."
            )

    def total_loss(self, labels: Sequence[Tensor]) -> float:
        """Return Σ -log p(label) over all batches, which must have passed the last block."""
        device = self._model.device
        total = 0.0
        for batch, (ids, batch_labels) in enumerate(zip(self._batches, labels, strict=True)):
            with self._patch_blocks(self._stub_finished_blocks(batch)):
                total += summed_loss(
                    self._model.module, None, ids.to(device), batch_labels.to(device)
                )
        return total

    def _make_stub(self, batch: int) -> Callable[..., Any]:
        """Return a `forward` that ignores its arguments and gives the saved output of `batch`."""
        # It is a copy, because a block may write into its input.
        output = _move_tensors(self._outputs[batch], self._model.device, copy=True)
        return lambda *_, **__: output

    def _stub_finished_blocks(self, batch: int) -> list[Callable[..., Any]]:
        return [self._make_stub(batch)] * self._next_block

    @contextlib.contextmanager
    def _patch_blocks(self, forwards: Sequence[Callable[..., Any]]) -> Iterator[None]:
        """Replace the `forward` methods of the model's first blocks, one for each of `forwards`."""
        blocks = list(self._model.blocks[: len(forwards)])
        for block, forward in zip(blocks, forwards, strict=True):
            block.forward = forward  # type: ignore[method-assign]
        try:
            with torch.no_grad():
                yield
        finally:
            for block in blocks:
                vars(block).pop("forward", None)

    def _call_model(self, batch: int) -> None:
        """Run the model's forward pass on one batch, until it ends or something stops it."""
        ids = self._batches[batch].to(self._model.device)
        # In Python 3.12, contextlib.suppress would keep the pass's tensors alive until the next
        # garbage collection.
        try:  # noqa: SIM105
            self._model.module(input_ids=ids, use_cache=False)
        except StopForward:
            pass

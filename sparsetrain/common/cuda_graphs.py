"""Capture a function in a CUDA graph, so that each later call is one launch and not hundreds."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sparsetrain.common.garbage import pause_garbage_collection

Inputs = dict[str, Tensor]
"""The tensors that a captured function takes, by name."""


@contextlib.contextmanager
def forbid_host_sync() -> Iterator[None]:
    """Raise an error at any host sync inside the `with` block.

    Use this for a trial run before a capture: a host sync during the capture itself would leave the
    stream in a broken state.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream on which `device` captures graphs.

    torch's default capture stream belongs to whichever device captured first. A new stream for each
    capture would leak memory, because cuBLAS keeps a workspace for every stream.
    """
    return torch.cuda.Stream(device)


def capture_graph(
    function: Callable[[Inputs], Tensor], example: Inputs
) -> Callable[[Inputs], Tensor]:
    """Capture `function` in a CUDA graph, and return a function that replays the graph.

    Args:
        function: What to capture. It must have run once already, so that nothing compiles during
            the capture.
        example: Inputs with the shapes and dtypes of all later ones. Unless they are all on a GPU,
            `function` is returned as it is.
    """
    if not all(tensor.is_cuda for tensor in example.values()):
        return function

    # A graph reads and writes fixed addresses, so each call copies its tensors in and out.
    static_inputs = {name: tensor.clone() for name, tensor in example.items()}
    graph = torch.cuda.CUDAGraph()
    device = next(iter(static_inputs.values())).device
    # A capture that fails does not switch back to the current stream by itself.
    restore_stream = torch.cuda.stream(torch.cuda.current_stream(device))
    with (
        torch.cuda.device(device),
        restore_stream,
        pause_garbage_collection(),  # Destroying an old graph would spoil this capture.
        torch.cuda.graph(graph, stream=_capture_stream(device)),
    ):
        static_output = function(static_inputs)

    def replay(inputs: Inputs) -> Tensor:
        for name, tensor in static_inputs.items():
            tensor.copy_(inputs[name])
        graph.replay()
        return static_output.clone()

    return replay

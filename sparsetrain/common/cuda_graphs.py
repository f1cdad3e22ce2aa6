"""CUDA graphs, which spare the host a model's launches."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Inputs = dict[str, Tensor]


@contextlib.contextmanager
def forbid_host_sync() -> Iterator[None]:
    """Raise where the host would wait for the GPU. Inside a capture, that would leave the stream in a broken state."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def _no_collecting() -> Iterator[None]:
    """Destroying an old graph would spoil the capture of a new one."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own lies on whichever device captured first, and cuBLAS keeps a workspace for each new one."""
    return torch.cuda.Stream(device)


def replayed(function: Callable[[Inputs], Tensor], example: Inputs) -> Callable[[Inputs], Tensor]:
    """Capture `function`, which must have run before, for inputs shaped like `example`. A CPU just calls it."""
    if not all(tensor.is_cuda for tensor in example.values()):
        return function
    inputs, graph = (
        {name: tensor.clone() for name, tensor in example.items()},
        torch.cuda.CUDAGraph(),
    )
    device = next(iter(inputs.values())).device
    usual = torch.cuda.stream(
        torch.cuda.current_stream(device)
    )  # a capture that fails does not return to it
    with (
        torch.cuda.device(device),
        usual,
        _no_collecting(),
        torch.cuda.graph(graph, stream=_capture_stream(device)),
    ):
        output = function(inputs)

    def replay(given: Inputs) -> Tensor:
        for name, tensor in inputs.items():
            tensor.copy_(given[name])
        graph.replay()
        return output.clone()

    return replay

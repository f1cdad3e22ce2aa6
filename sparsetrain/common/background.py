"""Copy tensors to the disk in another thread, while this one keeps the GPU busy."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

import torch


@contextlib.contextmanager
def in_background(work: Callable[[], None], device: torch.device) -> Iterator[Future[None]]:
    """Run `work` in a thread, and yield its future, whose `result` the caller must ask for.

    On a GPU it gets a stream of its own, which waits only for the kernels launched by now. The
    thread never outlives the `with` block, however often Ctrl-C is pressed, so the caller may then
    clean up. A `ThreadPoolExecutor` stops waiting at an interrupt.
    """
    stream = None
    if device.type == "cuda":
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
    future: Future[None] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    try:
        threading.Thread(target=run).start()
        yield future
    finally:
        while not (future.cancel() or future.done()):
            with contextlib.suppress(KeyboardInterrupt):
                wait([future])

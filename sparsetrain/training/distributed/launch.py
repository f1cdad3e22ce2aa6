"""Start this node's ranks, forward signals to them, and report their result once.

Users may start the ranks with torchrun or srun instead. `train.devices=N` does not use torch's
launchers, because they cannot stop a run as it needs to be stopped:

- `elastic_launch`, which is torchrun, turns SIGINT, SIGTERM and SIGHUP into an exception and kills
  the ranks after a timeout, 30 seconds by default. A large save can take longer. It cannot forward
  SLURM's SIGUSR1 without the same shutdown. It also logs its own report of a failed rank.
- `torch.multiprocessing.start_processes` forwards no signals. Its `join` takes any non-zero exit
  code for a failure and kills the other ranks, but a rank that has saved exits with 128 plus the
  signal's number while rank 0 may still be uploading its metrics. It ends orphans with SIGINT,
  which a rank must ignore so that Ctrl-C lets it finish its step.

This module imports neither Lightning nor `transformers`, so the launcher itself starts quickly.
"""

import contextlib
import dataclasses
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from sparsetrain.common.console import configure_logging
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.schema import Config
from sparsetrain.training.distributed.cluster import (
    defer_requeue_signal,
    local_ranks,
    warn_of_gpu_binding,
)
from sparsetrain.training.hardware import choose_hardware

# Once a rank has failed, the others have this long to exit by themselves.
_GRACE_SECONDS = 20.0
_POLL_SECONDS = 0.5
_MAX_MESSAGE_CHARACTERS = 10_000
_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

# Before it exits, a rank puts one (kind, text) message of these kinds on the launcher's queue.
_SUMMARY = "summary"
_USER_ERROR = "user error"
_TRACEBACK = "traceback"


def launch(config: Config) -> str:
    """Train in this process, or in one new process for each of `train.devices`.

    Returns the closing summary, which is empty unless rank 0 is among this process's ranks.
    """
    defer_requeue_signal()
    node_ranks = local_ranks(config.train)
    # Refuse settings that this machine cannot run before any process is started.
    hardware = choose_hardware(config.train, node_ranks[-1])
    if hardware.device.type == "cuda" and len(node_ranks) == 1:
        warn_of_gpu_binding(node_ranks[0])
    _share_cpu_threads(node_ranks[0].local_size)

    if len(node_ranks) == 1:
        from sparsetrain.training.run import train

        return train(config, node_ranks[0])

    with tempfile.TemporaryDirectory(prefix="sparsetrain-") as folder:
        # Ranks on a single node rendezvous through a file, so no port is opened for that.
        file_url = f"file://{Path(folder, 'rendezvous')}"
        node_ranks = [
            dataclasses.replace(ranks, init_method=ranks.init_method or file_url)
            for ranks in node_ranks
        ]
        return _run_in_processes(config, node_ranks)


def _share_cpu_threads(local_size: int) -> None:
    """Divide the CPU's threads among this node's ranks, unless the user has set their number."""
    if local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = max(torch.get_num_threads() // local_size, 1)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)


def _run_in_processes(config: Config, node_ranks: list[Ranks]) -> str:
    """Run each rank in a new process. Return the summary, or raise one error for all of them."""
    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    processes: list[BaseProcess] = [
        context.Process(target=_rank_main, args=(config, ranks, queue), name=f"Rank {ranks.rank}")
        for ranks in node_ranks
    ]
    with _forward_signals(processes) as received_signals:
        try:
            for process in processes:
                process.start()
            failed, messages = _wait_for_ranks(processes, queue)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()

    # A user error comes first, because it explains the lost connections of the other ranks.
    if _USER_ERROR in messages:
        raise UserError(messages[_USER_ERROR])
    if failed is None and _TRACEBACK not in messages:
        return messages[_SUMMARY]
    if received_signals:
        raise SystemExit(128 + received_signals[0])
    if failed is not None and failed.exitcode is not None:
        if _stopped_after_signal(failed):
            raise SystemExit(failed.exitcode)
        if failed.exitcode < 0:
            raise UserError(
                f"{failed.name} was killed by signal {-failed.exitcode}. Repeat the command to "
                "continue from the last checkpoint."
            )
    raise RuntimeError(f"A rank failed.\n\n{messages.get(_TRACEBACK, '')}")


def _wait_for_ranks(
    processes: list[BaseProcess], queue: Any
) -> tuple[BaseProcess | None, dict[str, str]]:
    """Wait until all ranks have exited, or until the grace period after a failure is over.

    Returns:
        The first process with a non-zero exit code, and the first non-empty message of each kind.
    """
    running = list(processes)
    failed = None
    messages: dict[str, str] = {}
    deadline = math.inf
    while running and time.monotonic() < deadline:
        multiprocessing.connection.wait([process.sentinel for process in running], _POLL_SECONDS)
        for process in list(running):
            if process.exitcode is not None:
                running.remove(process)
                if process.exitcode != 0 and failed is None:
                    failed = process
        while not queue.empty():
            kind, text = queue.get()
            messages[kind] = messages.get(kind) or text

        # A stop on a signal sets no deadline, since rank 0 may still be uploading its metrics.
        crashed = failed is not None and not _stopped_after_signal(failed)
        if crashed or _USER_ERROR in messages or _TRACEBACK in messages:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return failed, messages


def _stopped_after_signal(process: BaseProcess) -> bool:
    """Return whether a rank exited with 128 plus a signal's number, as it does after saving."""
    return process.exitcode is not None and process.exitcode > 128


@contextlib.contextmanager
def _forward_signals(processes: list[BaseProcess]) -> Iterator[list[int]]:
    """Pass this process's signals on to the ranks, and yield the list of those received.

    The ranks ignore SIGINT. The first Ctrl-C reaches them as SIGTERM, so that they save and stop,
    and the second as SIGKILL.
    """
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        to_send = number
        if number == signal.SIGINT:
            to_send = signal.SIGKILL if signal.SIGINT in received else signal.SIGTERM
        received.append(number)
        for process in processes:
            if process.pid is not None and process.exitcode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, to_send)

    original_handlers = {}
    for number in _FORWARDED_SIGNALS:
        # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            original_handlers[number] = signal.signal(number, forward)
    try:
        yield received
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)


def _rank_main(config: Config, ranks: Ranks, queue: Any) -> None:
    """Train as one rank, in a new process, and put the result on the launcher's `queue`."""
    # A terminal sends Ctrl-C to every process, but only the launcher may act on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    defer_requeue_signal()
    exit_with_parent()
    # Lightning reads this variable when it is imported.
    os.environ["RANK"] = str(ranks.rank)
    configure_logging()
    from sparsetrain.training.run import train

    try:
        queue.put((_SUMMARY, train(config, ranks)))
    except (UserError, OSError) as error:
        queue.put((_USER_ERROR, str(error)[:_MAX_MESSAGE_CHARACTERS]))
        raise SystemExit(1) from None
    except Exception:
        # This is usually a lost connection, which another rank's error explains better.
        queue.put((_TRACEBACK, traceback.format_exc()[-_MAX_MESSAGE_CHARACTERS:]))
        raise SystemExit(1) from None


def exit_with_parent() -> None:
    """Make this worker process end once its parent is gone, so that `kill -9` leaves no orphans."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_and_exit() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()

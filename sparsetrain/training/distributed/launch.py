"""Start this node's ranks, pass signals on to them, and report for them once."""

import contextlib
import dataclasses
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

from sparsetrain.common.console import route_messages
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.schema import Config
from sparsetrain.training.distributed.cluster import await_requeue, local_ranks
from sparsetrain.training.hardware import choose_hardware

_GRACE_SECONDS = 20.0  # for the other ranks to end by themselves, once one has failed


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _rank_main(config: Config, ranks: Ranks, outcomes: Any) -> None:
    signal.signal(
        signal.SIGINT, signal.SIG_IGN
    )  # a terminal sends Ctrl-C to all; the launcher alone acts on it
    await_requeue()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ["RANK"] = str(ranks.rank)  # Lightning reads it on import
    route_messages()
    from sparsetrain.training.run import train

    try:
        outcomes.put(("summary", train(config, ranks)))
    except (UserError, OSError) as error:
        outcomes.put(("error", str(error)[:10_000]))
        raise SystemExit(1) from None
    except Exception:  # most often a lost connection, which another rank's error explains
        outcomes.put(("crash", traceback.format_exc()[-10_000:]))
        raise SystemExit(1) from None


@contextlib.contextmanager
def _forwarding_signals(processes: list[BaseProcess]) -> Iterator[list[int]]:
    """Yields the signals received. A second Ctrl-C ends the ranks at once."""
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        passed = (
            number
            if number != signal.SIGINT
            else signal.SIGKILL
            if number in received
            else signal.SIGTERM
        )
        received.append(number)
        for process in processes:
            if process.pid is not None and process.exitcode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, passed)

    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
    before = {
        number: signal.signal(number, forward)
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait(processes: list[BaseProcess], outcomes: Any) -> tuple[BaseProcess | None, dict[str, str]]:
    """Returns the first process that failed, and the first message of each kind."""
    running, told = list(processes), dict[str, str]()
    failed, deadline = None, float("inf")
    while running and time.monotonic() < deadline:
        multiprocessing.connection.wait([process.sentinel for process in running], 0.5)
        for process in [process for process in running if process.exitcode is not None]:
            running.remove(process)
            failed = failed or (process if process.exitcode else None)
        while not outcomes.empty():
            kind, text = outcomes.get()
            told[kind] = told.get(kind) or text
        # Above 128, a rank has saved and stopped, and rank 0 may still be uploading its metrics.
        if told.keys() - {"summary"} or (failed and (failed.exitcode or 0) <= 128):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return failed, told


def _run_ranks(config: Config, places: list[Ranks]) -> str:
    context = multiprocessing.get_context("spawn")
    outcomes = context.SimpleQueue()
    processes: list[BaseProcess] = [
        context.Process(
            target=_rank_main, args=(config, ranks, outcomes), name=f"Rank {ranks.rank}"
        )
        for ranks in places
    ]
    with _forwarding_signals(processes) as received:
        try:
            for process in processes:
                process.start()
            failed, told = _wait(processes, outcomes)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
    if "error" in told:
        raise UserError(told["error"])
    if failed is None and "crash" not in told:
        return told["summary"]
    code = (failed.exitcode if failed else None) or 1
    if received or code > 128:
        raise SystemExit(128 + received[0] if received else code)
    if failed and code < 0:
        raise UserError(
            f"{failed.name} was killed by signal {-code}. Repeat the command to go on from the last save."
        )
    raise RuntimeError(f"A rank failed.\n\n{told.get('crash', '')}")


def launch(config: Config) -> str:
    """Train in this process, or in one for each of `train.devices`. Returns the summary, which only rank 0 has."""
    await_requeue()
    places = local_ranks(config.train)
    choose_hardware(config.train, places[-1])
    if places[0].local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = max(torch.get_num_threads() // places[0].local_size, 1)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    if len(places) == 1:
        from sparsetrain.training.run import train

        return train(config, places[0])
    with tempfile.TemporaryDirectory(prefix="sparsetrain-") as folder:
        here = f"file://{Path(folder, 'meeting')}"  # on one node, no port is opened for it
        return _run_ranks(
            config,
            [dataclasses.replace(ranks, init_method=ranks.init_method or here) for ranks in places],
        )

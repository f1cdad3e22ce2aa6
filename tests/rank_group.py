"""Rank processes that stay up for many tests, since starting them takes longer than any test."""

import faulthandler
import gc
import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

import torch

from sparsetrain import UserError
from sparsetrain.common.ranks import Ranks

# A call that takes longer than this counts as deadlocked.
TIMEOUT_SECONDS = 240


def _serve(ranks, device, pipe):
    """Run the functions that arrive on `pipe`, and answer each with (status, result)."""
    os.environ.update(RANK=str(ranks.rank), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ["DS_ACCELERATOR"] = torch.device(device).type
    torch.set_num_threads(1)
    with ranks.process_group(torch.device(device)):
        while True:
            function, args, kwargs = pipe.recv()
            # ZeRO-3 collects garbage whenever it starts. Unless the libraries' objects are frozen,
            # that takes as long as a test.
            gc.collect()
            gc.freeze()
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS - 5)  # to show where a rank hangs
            try:
                pipe.send(("returned", function(*args, ranks=ranks, **kwargs)))
            except (UserError, SystemExit) as error:
                pipe.send(("raised", error))
            except BaseException:
                pipe.send(("crashed", traceback.format_exc()))
            faulthandler.cancel_dump_traceback_later()


class RankGroup:
    """`size` processes in one process group. They start at the first call, and after a crash."""

    def __init__(self, size, tmp_path_factory, device="cpu"):
        self._size = size
        self._tmp_path_factory = tmp_path_factory
        self._device = device
        self._workers = []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        init_method = f"file://{self._tmp_path_factory.mktemp('ranks')}/rendezvous"
        for rank in range(self._size):
            parent_end, child_end = context.Pipe()
            ranks = Ranks(rank, self._size, rank, self._size, init_method)
            process = context.Process(target=_serve, args=(ranks, self._device, child_end))
            process.start()
            child_end.close()
            self._workers.append((process, parent_end))

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def each(self, function, *args, **kwargs):
        """Call `function(*args, ranks=..., **kwargs)` on every rank, and return all results.

        A `UserError` or `SystemExit` must be the same on all ranks, and is then raised here.
        """
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, args, kwargs))

        # Any rank may crash first, and leave the others waiting for it.
        pipes = [pipe for _, pipe in self._workers]
        answers = {}
        while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in answers]:
            ready = wait(waiting, TIMEOUT_SECONDS)
            rank = pipes.index((ready or waiting)[0])
            status, result = ready[0].recv() if ready else ("crashed", f"no answer after {answers}")
            if status == "crashed":
                self.close()
                raise AssertionError(f"rank {rank}: {result}")
            answers[rank] = status, result
        statuses = [answers[rank][0] for rank in range(self._size)]
        results = [answers[rank][1] for rank in range(self._size)]

        assert len(set(statuses)) == 1, results
        if statuses[0] == "raised":
            assert len({str(error) for error in results}) == 1, results
            raise results[0]
        return results

    def __call__(self, function, *args, **kwargs):
        """Call `function` on every rank, as `each` does, and return rank 0's result."""
        return self.each(function, *args, **kwargs)[0]

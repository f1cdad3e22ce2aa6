"""Ranks that stay up for many cases, since starting them takes longer than any one case."""

import gc
import multiprocessing
import os
import traceback

import torch

from sparsetrain import UserError
from sparsetrain.common.ranks import Ranks

SECONDS = 240  # after which a case counts as deadlocked


def _serve(ranks, device, pipe):
    os.environ.update(RANK=str(ranks.rank), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    with ranks.process_group(torch.device(device)):
        while True:
            case, arguments, keywords = pipe.recv()
            gc.collect()
            gc.freeze()  # ZeRO-3 collects whenever it starts, which takes as long as a case if it walks the libraries
            try:
                pipe.send(("value", case(*arguments, ranks=ranks, **keywords)))
            except (UserError, SystemExit) as error:
                pipe.send(("refusal", error))
            except BaseException:
                pipe.send(("crash", traceback.format_exc()))


class RankGroup:
    def __init__(self, size, folders, device="cpu"):
        self._size, self._folders, self._device, self._workers = size, folders, device, []

    def _start(self):
        context, meeting = (
            multiprocessing.get_context("spawn"),
            f"file://{self._folders.mktemp('ranks')}/meeting",
        )
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            ranks = Ranks(rank, self._size, rank, self._size, meeting)
            process = context.Process(target=_serve, args=(ranks, self._device, theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def each(self, case, *arguments, **keywords):
        """Call `case(..., ranks=)` on every rank. Returns their values, or raises the refusal that they all gave."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((case, arguments, keywords))
        answers = []
        for rank, (_, pipe) in enumerate(self._workers):
            answers.append(pipe.recv() if pipe.poll(SECONDS) else ("crash", "no answer"))
            if answers[-1][0] == "crash":
                self.close()
                raise AssertionError(f"rank {rank}: {answers[-1][1]}")
        assert len({kind for kind, _ in answers}) == 1, answers
        if answers[0][0] == "refusal":
            assert len({str(error) for _, error in answers}) == 1, answers
            raise answers[0][1]
        return [value for _, value in answers]

    def __call__(self, case, *arguments, **keywords):
        return self.each(case, *arguments, **keywords)[0]

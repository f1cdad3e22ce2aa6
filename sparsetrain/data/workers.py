"""Tokenize batches on every core, in worker processes that this module is also the program of.

The tokenizer's own threads are not enough. Only Python can take the ids out of their results, and
on many cores that takes as long as the tokenizing.

`multiprocessing` is not used. Its `spawn` runs the user's script again, its `fork` leaves the
cache's locks with the children, and its workers outlive a parent that is killed. Ours end when
their pipe closes. They import neither torch nor `transformers`.
"""

import contextlib
import os
import pickle
import struct
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import tokenizers

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError

_MAX_WORKERS = 16  # Each holds a copy of the tokenizer. On more cores, each has several threads.
_BATCHES_WITHOUT_WORKERS = 16  # A short text is done before workers could start.
_STRUCT_CODES = {"<u2": "H", "<u4": "I"}


class Segment(NamedTuple):
    """A stretch of a document, whose ids are `before`, then those of `text`, and then `after`.

    Attributes:
        before: Ids that are known already, such as BOS.
        text: What to tokenize. It may begin with the end of the previous segment, as context.
        context_tokens: How many of the first tokens are that context's, and are left out.
        keeps_special: Whether a special token that `text` spells out becomes that token.
        after: Ids that are known already, such as EOS.
    """

    before: list[int]
    text: str
    context_tokens: int
    keeps_special: bool
    after: list[int]


def tokenize(backend: tokenizers.Tokenizer, texts: list[str], keep_special: bool) -> list[Any]:
    """Return the encoding of each text, with no token added."""
    backend.encode_special_tokens = not keep_special
    return list(backend.encode_batch_fast(texts, add_special_tokens=False))


def encode_segments(backend: tokenizers.Tokenizer, dtype: str, segments: list[Segment]) -> bytes:
    """Return the ids of all segments, as the bytes of one array."""
    encodings = {}
    for keep_special in {segment.keeps_special for segment in segments}:
        texts = [segment.text for segment in segments if segment.keeps_special == keep_special]
        encodings[keep_special] = iter(tokenize(backend, texts, keep_special))
    ids: list[int] = []
    for segment in segments:
        ids += segment.before
        ids += next(encodings[segment.keeps_special]).ids[segment.context_tokens :]
        ids += segment.after
    return struct.pack(f"<{len(ids)}{_STRUCT_CODES[dtype]}", *ids)


def usable_cores() -> int:
    """Return the number of cores that this process may use. `RAYON_NUM_THREADS` overrides it."""
    requested = os.environ.get("RAYON_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class EncoderPool:
    """Runs `encode_segments`, at first in this process, and in workers once the text proves long.

    Each worker is served by a thread of its own, which waits on its pipes.
    """

    def __init__(self, backend: tokenizers.Tokenizer, dtype: str) -> None:
        self._backend = backend
        self._dtype = dtype
        self._cores = usable_cores()
        self._size = min(self._cores, _MAX_WORKERS)
        self._submitted = 0
        self._setup: tuple[str, str] | None = None
        self._threads = ThreadPoolExecutor(self._size)
        self._own = threading.local()
        self._workers: list[subprocess.Popen[bytes]] = []

    @property
    def depth(self) -> int:
        """How many batches must be under way to keep every core busy."""
        return 1 if self._setup is None else 3 * self._size

    def submit(self, segments: list[Segment]) -> Future[bytes]:
        self._submitted += 1
        if self._size > 1 and self._submitted > _BATCHES_WITHOUT_WORKERS:
            self._setup = self._setup or (self._backend.to_str(), self._dtype)
            return self._threads.submit(self._encode_in_worker, segments)
        result: Future[bytes] = Future()
        result.set_result(encode_segments(self._backend, self._dtype, segments))
        return result

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.kill()
            worker.communicate()

    def _start_worker(self) -> subprocess.Popen[bytes]:
        threads = ceil_div(self._cores, self._size)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "RAYON_NUM_THREADS": str(threads),
            "TOKENIZERS_PARALLELISM": "true" if threads > 1 else "false",
        }
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            process_group=0,  # Ctrl-C is for the parent alone.
        )
        self._workers.append(worker)
        return worker

    def _encode_in_worker(self, segments: list[Segment]) -> bytes:
        requests: list[Any] = [list(map(tuple, segments))]
        if not hasattr(self._own, "worker"):
            self._own.worker = self._start_worker()
            requests.insert(0, self._setup)
        worker = self._own.worker
        try:
            for request in requests:
                worker.stdin.write(pickle.dumps(request))
            worker.stdin.flush()
            return bytes(pickle.load(worker.stdout))
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            worker.kill()
            raise UserError(
                f"A tokenizing process ended with status {worker.wait()}. If memory is short, set "
                "RAYON_NUM_THREADS to fewer cores. Repeat the command to continue."
            ) from error


def _serve() -> None:
    """Answer the parent's batches until it closes the pipe or dies."""
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        description, dtype = pickle.load(sys.stdin.buffer)
        backend = tokenizers.Tokenizer.from_str(description)
        while True:
            segments = [Segment(*fields) for fields in pickle.load(sys.stdin.buffer)]
            sys.stdout.buffer.write(pickle.dumps(encode_segments(backend, dtype, segments)))
            sys.stdout.buffer.flush()
    os._exit(0)  # A normal exit would try to flush the broken pipe again.


if __name__ == "__main__":
    _serve()

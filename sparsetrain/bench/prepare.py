"""`bench prepare`: tokenizing into an empty cache, beside the bare tokenizer on the same cores."""

import contextlib
import hashlib
import itertools
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import PreTrainedTokenizerFast

from sparsetrain.bench.harness import BenchmarkReport, TableRow
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.data.corpus import prepare_corpus
from sparsetrain.data.records import TextPiece
from sparsetrain.data.settings import DataSettings
from sparsetrain.data.sources import find_source
from sparsetrain.data.special_tokens import added_bos
from sparsetrain.data.token_cache import open_tokens
from sparsetrain.data.tokens import DocumentEncoder
from sparsetrain.data.workers import tokenize, usable_cores

_DOCUMENT_CHARACTERS = 4096  # about the mean of a web corpus
_SAMPLE_DOCUMENTS = 4096
_BARE_BATCH_DOCUMENTS = 2048
_MEMORY_SAMPLE_SECONDS = 0.25
_COLUMNS = {
    "path": ("Path", "{}"),
    "megabytes": ("MB", "{:,.0f}"),
    "seconds": ("s", "{:.1f}"),
    "megabytes_per_s": ("MB/s", "{:.1f}"),
    "peak_memory_mib": ("peak MiB", "{:,.0f}"),
}


def _sample_documents(data: str, field: str) -> list[str]:
    """Return the start of a source, as documents of bounded length."""
    pieces = find_source(data, field).pieces()
    texts = (piece.text for piece in pieces if isinstance(piece, TextPiece))
    parts = (
        text[start : start + _DOCUMENT_CHARACTERS]
        for text in texts
        for start in range(0, len(text), _DOCUMENT_CHARACTERS)
    )
    documents = list(itertools.islice(filter(str.strip, parts), _SAMPLE_DOCUMENTS))
    if not documents:
        raise UserError(f"{data} holds no plain text to tokenize.")
    return documents


def _write_jsonl(path: Path, sample: list[str], size: float) -> tuple[list[str], float]:
    """Repeat `sample` up to `size` bytes of text. Return the documents and their true size."""
    documents = []
    written = 0
    with path.open("w", encoding="utf-8") as out:
        for text in itertools.cycle(sample):
            out.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
            documents.append(text)
            written += len(text.encode())
            if written >= size:
                break
    return documents, written


@contextlib.contextmanager
def _watch_memory() -> Iterator[list[int]]:
    """Yield a list that receives samples of the resident bytes of this process and its workers."""
    samples: list[int] = []
    done = threading.Event()

    def watch() -> None:
        process = psutil.Process()
        while not samples or not done.wait(_MEMORY_SAMPLE_SECONDS):
            with contextlib.suppress(psutil.NoSuchProcess):
                # A child that has not become a worker yet still shows its parent's memory.
                own = process.cmdline()
                workers = [child for child in process.children() if child.cmdline() != own]
                samples.append(sum(each.memory_info().rss for each in [process, *workers]))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def _row(path: str, size: float, seconds: float) -> TableRow:
    megabytes = size / 1e6
    return {
        "path": path,
        "megabytes": megabytes,
        "seconds": seconds,
        "megabytes_per_s": megabytes / seconds,
    }


def _time_bare_tokenizer(
    tokenizer: PreTrainedTokenizerFast, documents: list[str]
) -> tuple[float, str]:
    """Return the seconds inside the tokenizer's own call, and the checksum that `prepare` needs."""
    encoder = DocumentEncoder(tokenizer)
    bos = [] if added_bos(tokenizer) in (None, encoder.eos_id) else [encoder.bos_id]
    checksum = hashlib.sha256()
    seconds = 0.0
    with progress("The bare tokenizer", len(documents)) as bar:
        for first in range(0, len(documents), _BARE_BATCH_DOCUMENTS):
            batch = documents[first : first + _BARE_BATCH_DOCUMENTS]
            start = time.perf_counter()
            encodings = tokenize(encoder.backend, batch, keep_special=False)
            seconds += time.perf_counter() - start
            for encoding in encodings:
                checksum.update(np.array([*bos, *encoding.ids, encoder.eos_id], encoder.dtype).data)
            del encodings  # Freeing them is not the tokenizer's time.
            bar.update(first + len(batch))
    return seconds, checksum.hexdigest()


def bench_prepare(
    data: str, field: str, tokenizer_name: str | None, megabytes: float | None
) -> BenchmarkReport:
    """Time `prepare` on a JSONL file and on a tenth of it, and check its ids.

    Args:
        data: The source whose start is repeated to fill the files.
        field: The field that holds its text.
        tokenizer_name: A folder or a Hub name, or None to train a tokenizer on the sample, untimed.
        megabytes: The text in the larger file. The default is 64 MB for each core.
    """
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # The baseline gets every core too.
    cores = usable_cores()
    sample = _sample_documents(data, field)
    full_size = (megabytes or 64 * cores) * 1e6
    rows: list[TableRow] = []
    with tempfile.TemporaryDirectory(prefix="sparsetrain-") as folder:
        file = Path(folder, "text.jsonl")
        settings = DataSettings(
            path=str(file), tokenizer=tokenizer_name, seq_len=1, cache_dir=folder
        )
        _write_jsonl(file, sample, min(sum(map(len, sample)), full_size / 20))
        tokenizer = prepare_corpus(settings, 0, 1).tokenizer
        for size in (full_size / 10, full_size):
            documents, size = _write_jsonl(file, sample, size)
            settings.cache_dir = str(Path(folder, f"cache-{len(rows)}"))
            with _watch_memory() as memory:
                start = time.perf_counter()
                corpus = prepare_corpus(settings, 0, 1, tokenizer)
                rows.append(_row("prepare", size, time.perf_counter() - start))
            rows[-1]["peak_memory_mib"] = max(memory) / 2**20
        checksum = open_tokens(corpus.cache_folders[0]).checksum
    seconds, expected_checksum = _time_bare_tokenizer(tokenizer, documents)
    small, large = rows
    return BenchmarkReport(
        device=torch.device("cpu"),
        setup={"cores": cores, "data": data, "tokenizer": tokenizer_name or "trained"},
        columns=_COLUMNS,
        rows=[small, large, _row("bare tokenizer", size, seconds)],
        summary={
            "speedup": seconds / large["seconds"],
            "memory_ratio": large["peak_memory_mib"] / small["peak_memory_mib"],
        },
        failure=None if checksum == expected_checksum else "the ids differ from the tokenizer's",
    )

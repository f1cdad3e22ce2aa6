"""Tokenizing in shards: on workers, among processes, and after a kill."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest
from data_cases import framed, make_tokenizer, prepare, tokens_of, words, write_jsonl

from sparsetrain import UserError
from sparsetrain.data import sources, tokenizing, workers
from sparsetrain.data.data_source import SourceRecord
from sparsetrain.data.tokenizing import _TokenizingJob

TOKENIZER = make_tokenizer()
TEXTS = [words(40, seed) for seed in range(200)]
EXPECTED = framed(TOKENIZER, TEXTS)


@pytest.fixture(autouse=True)
def tiny_shards(monkeypatch):
    monkeypatch.setattr(sources, "_MIN_SHARD_BYTES", 5000)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(tokenizing, "_SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(tokenizing, "_POLL_SECONDS", 0.01)
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "text/a.jsonl", TEXTS)


@pytest.fixture
def appended(monkeypatch):
    """A list that receives the thread and the number of documents of each batch that is written."""
    batches = []
    append = _TokenizingJob._append

    def record(job, batch, ids):
        batches.append((threading.get_ident(), len(batch.segments)))
        append(job, batch, ids)

    monkeypatch.setattr(_TokenizingJob, "_append", record)
    return batches


def documents(batches):
    return sum(count for _, count in batches)


def kill_at_call(method, number, work):
    """Do `work` in a child process, which gets SIGKILL at that call of the job's `method`."""

    def child():
        calls = iter(range(1, number))
        original = getattr(_TokenizingJob, method)

        def die_or_call(*arguments):
            if next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments)

        setattr(_TokenizingJob, method, die_or_call)
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("limit", [None, 100, 5000, len(EXPECTED), 10**6])
def test_grouped_and_split_files_give_the_ids_in_order(tmp_path, limit):
    folder = tmp_path / "text"
    for number in range(10):
        write_jsonl(folder / f"a{number}.jsonl", TEXTS[5 * number : 5 * number + 5])
    write_jsonl(folder / "b.jsonl", TEXTS[50:120])
    wide = write_jsonl(folder / "c.jsonl", TEXTS[120:140])
    wide.write_text(wide.read_text(), "utf-16")
    table = pyarrow.table({"text": TEXTS[140:]})
    pyarrow.parquet.write_table(table, folder / "d.parquet", row_group_size=7, compression=None)
    shards = sources.find_source(str(folder), "text").shards()
    names = [shard.files[0].path.name for shard in shards]
    assert len(shards[0].files) > 1 and min(names.count("b.jsonl"), names.count("d.parquet")) > 1
    corpus = prepare(tmp_path, folder, TOKENIZER, max_tokens=limit)
    assert tokens_of(corpus).tolist() == EXPECTED[:limit]
    assert not list((tmp_path / "cache").rglob("*.unfinished"))


def test_an_error_in_a_later_shard_names_its_line_unless_the_limit_comes_first(tmp_path, file):
    file.write_bytes(file.read_bytes() + b"broken\n")
    with pytest.raises(UserError, match="line 201: broken JSON"):
        prepare(tmp_path, file, TOKENIZER)
    assert prepare(tmp_path, file, TOKENIZER, max_tokens=5000).token_counts == [5000]


@pytest.mark.parametrize("gap", [" ", "\r\n", " \ufeff", "  \n\n "])
def test_a_plain_text_is_split_and_stays_one_document(tmp_path, gap):
    file = tmp_path / "a.txt"
    text = " ".join(TEXTS).replace(" a ", gap)
    file.write_text(text, "utf-8-sig", newline="")
    assert len(sources.find_source(str(file), "text").shards()) > 3
    expected = framed(TOKENIZER, [text.replace("\r\n", "\n")])
    assert tokens_of(prepare(tmp_path, file, TOKENIZER)).tolist() == expected
    assert len(sources.find_source(str(file), "text", record=SourceRecord(1)).shards()) == 1

    file.write_bytes(file.read_bytes() + b"\xff")
    last_line = text.count("\n") + 1
    with pytest.raises(UserError, match=f"line {last_line}: not valid"):
        prepare(tmp_path, file, TOKENIZER)


def test_json_is_split_only_if_it_has_lines(tmp_path):
    file = write_jsonl(tmp_path / "a.json", TEXTS)
    assert len(sources.find_source(str(file), "text").shards()) > 3
    assert tokens_of(prepare(tmp_path, file, TOKENIZER)).tolist() == EXPECTED
    file.write_text("[" + ",\n".join(file.read_text().splitlines()) + "]")
    assert tokens_of(prepare(tmp_path, file, TOKENIZER)).tolist() == EXPECTED


def test_a_full_disk_is_named_and_loses_nothing(tmp_path, file, appended, monkeypatch):
    append = _TokenizingJob._append

    def fill_up(*arguments):
        if len(appended) == 20:
            raise OSError(28, "No space left on device")
        append(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"cache/.*No space"):
        patch.setattr(_TokenizingJob, "_append", fill_up)
        prepare(tmp_path, file, TOKENIZER)
    assert tokens_of(prepare(tmp_path, file, TOKENIZER)).tolist() == EXPECTED
    assert documents(appended) == len(TEXTS)


def test_workers_give_the_same_ids_and_a_dead_one_loses_nothing(tmp_path, file, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    started = []
    start = workers.EncoderPool._start_worker

    def start_worker(pool):
        started.append(worker := start(pool))
        if len(started) == 1:
            worker.kill()
        return worker

    monkeypatch.setattr(workers.EncoderPool, "_start_worker", start_worker)
    monkeypatch.setattr(workers, "_BATCHES_WITHOUT_WORKERS", 3)
    with pytest.raises(UserError, match="status -9"):
        prepare(tmp_path, file, TOKENIZER)
    assert tokens_of(prepare(tmp_path, file, TOKENIZER)).tolist() == EXPECTED
    assert len(started) >= 3 and all(worker.returncode is not None for worker in started)


@pytest.mark.parametrize("limit", [None, 7000])
def test_jobs_share_the_shards(tmp_path, file, appended, monkeypatch, limit):
    """Each job is a thread here. Their locks are those that processes take."""
    everyone = threading.Barrier(3, timeout=30)
    has_waited = threading.local()
    append = _TokenizingJob._append

    def append_once_all_have_a_shard(*arguments):
        if not vars(has_waited):
            has_waited.place = everyone.wait()
        append(*arguments)

    monkeypatch.setattr(_TokenizingJob, "_append", append_once_all_have_a_shard)
    with ThreadPoolExecutor(3) as threads:
        options = {"given": TOKENIZER, "max_tokens": limit}
        jobs = [threads.submit(prepare, tmp_path, file, **options) for _ in range(3)]
    assert all(tokens_of(job.result()).tolist() == EXPECTED[:limit] for job in jobs)
    assert len({thread for thread, _ in appended}) == 3
    assert limit or documents(appended) == len(TEXTS)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("method", "call", "most"), [("_save", 23, 110), ("_copy", 4, 0)])
def test_a_killed_job_is_continued(tmp_path, file, appended, method, call, most):
    kill_at_call(method, call, lambda: prepare(tmp_path, file, TOKENIZER))
    assert tokens_of(prepare(tmp_path, file, TOKENIZER)).tolist() == EXPECTED
    assert documents(appended) <= most


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_damaged_shard_is_tokenized_again_alone(tmp_path, file, appended):
    kill_at_call("join", 1, lambda: prepare(tmp_path, file, TOKENIZER))
    (shard,) = (tmp_path / "cache").rglob("00002.bin")
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"00002\.bin is damaged"):
        prepare(tmp_path, file, TOKENIZER)
    assert tokens_of(prepare(tmp_path, file, TOKENIZER)).tolist() == EXPECTED
    assert 0 < documents(appended) < 40


@pytest.mark.parametrize("given", [TOKENIZER, None], ids=["tokens", "tokenizer"])
def test_a_file_that_is_edited_and_restored_leaves_nothing_wrong(
    tmp_path, file, monkeypatch, given
):
    original = file.read_bytes()
    times = (file.stat().st_atime_ns, file.stat().st_mtime_ns)
    fingerprint = sources.LocalFiles.fingerprint

    def edit_after_hashing(source, cache):
        result = fingerprint(source, cache)
        time.sleep(0.02)  # A file's times move in ticks.
        file.write_bytes(original.replace(b"cat", b"dog"))
        os.utime(file, ns=times)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(sources.LocalFiles, "fingerprint", edit_after_hashing)
        with pytest.raises(UserError, match=r"a\.jsonl changed"):
            prepare(tmp_path, file, given)
    file.write_bytes(original)
    corpus = prepare(tmp_path, file, given)
    assert tokens_of(corpus).tolist() == framed(corpus.tokenizer, TEXTS)
    assert "Ġdog" not in corpus.tokenizer.get_vocab()

"""`bench prepare` measures the same text on both paths, and checks the ids."""

import pytest
from data_cases import make_tokenizer, words

from sparsetrain.bench.prepare import bench_prepare
from sparsetrain.data import workers


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_report_has_both_sizes_and_notices_wrong_ids(tmp_path, monkeypatch, is_wrong):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # restores it after the benchmark
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text(words(5000))
    if is_wrong:
        encode = workers.encode_segments
        monkeypatch.setattr(workers, "encode_segments", lambda *arguments: encode(*arguments)[2:])
    report = bench_prepare(str(tmp_path / "a.txt"), "text", str(tmp_path / "tokenizer"), 0.2)
    assert [row["megabytes"] for row in report.rows] == pytest.approx([0.02, 0.2, 0.2], abs=0.005)
    assert set(report.summary) == {"speedup", "memory_ratio"}
    assert (report.failure is not None) == is_wrong

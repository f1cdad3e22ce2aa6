"""Token ids as input, in the layouts that other tools write."""

import io
import os
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from data_cases import BOS, EOS, make_tokenizer, prepare, tokens_of, words, write_jsonl
from training_cases import column, smoke

from sparsetrain import UserError
from sparsetrain.data import token_files
from sparsetrain.data.corpus import TextStream

TOKENIZER = make_tokenizer("$A")
IDS = np.random.RandomState(0).randint(0, len(TOKENIZER), 600)


def bare(dtype):
    return IDS.astype(dtype).tobytes()


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def llm_c(magic, version, dtype):
    return struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0") + bare(dtype)


def megatron(code, dtype):
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, 2, 3)
    arrays = struct.pack("<2i2q3q", 100, 500, 0, 100 * np.dtype(dtype).itemsize, 0, 1, 2)
    return {"a.bin": bare(dtype), "a.idx": header + arrays}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder / next(iter(files))


LAYOUTS = {
    "npy": {"a.npy": npy(IDS.astype("<u2"))},
    "npy rows": {"a.npy": npy(IDS.reshape(6, 100))},
    "npy big-endian": {"a.NPY": npy(IDS.astype(">i4"))},
    "nanoGPT": {"a.bin": bare("<u2")},
    "bare 32": {"a.bin": bare("<u4")},
    "bare 64": {"a.bin": bare("<i8")},
    "llm.c": {"a.bin": llm_c(20240520, 1, "<u2")},
    "llm.c 32": {"a.bin": llm_c(20240801, 7, "<u4")},
    "Megatron": megatron(8, "<u2"),
    "Megatron 32": megatron(4, "<i4"),
    "datatrove": {"a.ds": bare("<u2"), "a.ds.index": struct.pack("<2Q", 100, 600)},
    "datatrove 32": {"a.ds": bare("<u4"), "a.ds.index": struct.pack("<2Q", 100, 600)},
    "datatrove metadata": {"a.ds": bare("<u4"), "a.ds.metadata": b"gpt2|4\n600\n600 T"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read_in_place_alone_and_in_its_folder(tmp_path, caplog, layout):
    file = write(tmp_path / "ids", LAYOUTS[layout] | {"README.md": b"A card."})
    for name in (file, file.parent):
        ids = TextStream(str(name)).tokens(TOKENIZER)
        assert np.array_equal(ids, IDS)
        assert not ids.flags.writeable and not ids.flags.owndata
    assert prepare(tmp_path, file, TOKENIZER).token_counts == [len(IDS)]
    assert not (tmp_path / "cache").exists() and "skipping" not in caplog.text


@pytest.mark.parametrize("name", ["a", "a.idx"])
def test_megatrons_pair_is_also_named_by_its_prefix(tmp_path, name):
    write(tmp_path, megatron(8, "<u2"))
    assert np.array_equal(TextStream(str(tmp_path / name)).tokens(TOKENIZER), IDS)


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ({"a.npy": npy(np.append(IDS, 300))}, "position 600 .* id 300"),
        ({"a.npy": npy(np.append(IDS, -100))}, "position 600 .* id -100"),
        ({"a.bin": np.append(IDS, 2**16 + 5).astype("<u4").tobytes()}, "id 65541"),
        ({"a.npy": npy(IDS / 2)}, "float64"),
        ({"a.npy": npy(np.array([[1], [2, 3]], object))}, "as an array"),
        ({"a.npy": npy(IDS.reshape(6, 100).T)}, "C order"),
        ({"a.npy": npy(IDS)[:-8]}, "as an array"),
        ({"a.npy": npy(IDS[:0])}, "empty"),
        ({"a.npy": bare("<u2")}, r"data\.token_dtype"),
        ({"a.bin": bytes(1200)}, r"data\.token_dtype"),
        ({"a.bin": b"PK\3\4" + bare("<u2")}, r"data\.token_dtype"),
        ({"a.bin": words(500).encode()}, "holds text"),
        ({"a.bin": b"version https://git-lfs.github.com/spec/v1\nsize 9\n"}, "Git LFS"),
        ({"a.bin": bare("<u2")[:-1]}, "1,199 bytes"),
        ({"a.bin": llm_c(20240520, 1, "<u2")[:-2]}, "600 ids"),
        ({"a.bin": llm_c(20240520, 3, "<u2")}, "version 3"),
        (megatron(8, "<u2") | {"a.bin": bare("<u2")[:-2]}, r"a\.idx .*600 ids"),
        (megatron(7, "<f4"), "code 7"),
        (megatron(8, "<u2") | {"a.idx": b"TNTIDX\0\0"}, "MMIDIDX"),
        ({"a.ds": bare("<u2"), "a.ds.index": struct.pack("<Q", 601)}, "601 ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_by_name(tmp_path, files, pattern):
    with pytest.raises(UserError, match=pattern) as error:
        prepare(tmp_path, write(tmp_path / "ids", files), TOKENIZER)
    assert "ids/a." in str(error.value)


def test_a_stated_type_and_a_missing_tokenizer(tmp_path):
    file = write(tmp_path / "ids", {"a.npy": bare("<u4")})
    assert prepare(tmp_path, file, TOKENIZER, token_dtype="uint32").token_counts == [600]
    with pytest.raises(UserError, match=r"token ids.*data\.tokenizer"):
        prepare(tmp_path, file, token_dtype="uint32")


@pytest.mark.parametrize("limit", [None, 333])
def test_many_files_give_the_batches_of_one_with_few_of_them_open(tmp_path, limit):
    parts = [IDS[:0], *np.split(IDS, 300)]
    write(tmp_path / "ids", {f"{n:03d}.npy": npy(ids) for n, ids in enumerate(parts)})
    whole = write(tmp_path, {"whole.npy": npy(IDS.astype("<u2"))})
    token_files._memory_map.cache_clear()
    open_before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    many, one = (
        prepare(tmp_path, p, TOKENIZER, max_tokens=limit) for p in (tmp_path / "ids", whole)
    )
    for split in ("train", "validation"):
        batches = [getattr(corpus, split).batch(range(40))["labels"] for corpus in (many, one)]
        assert batches[0].equal(batches[1])
    assert len(os.listdir("/dev/fd")) - open_before <= 256  # noqa: PTH208
    token_files._memory_map.cache_clear()


def test_a_row_of_ids_is_a_document_unless_it_has_its_own_eos(tmp_path):
    tokenizer = make_tokenizer()
    rows = [[7, 8], [BOS, 9], [7, EOS, 8], []]
    expected = [BOS, 7, 8, EOS, BOS, 9, EOS, 7, EOS, 8]
    jsonl = write_jsonl(tmp_path / "a.jsonl", rows, "input_ids")
    assert TextStream(str(jsonl)).tokens(tokenizer).tolist() == expected
    padded = {
        "input_ids": [row + [EOS] * (4 - len(row)) for row in rows],
        "attention_mask": [[1] * len(row) + [0] * (4 - len(row)) for row in rows],
    }
    pyarrow.parquet.write_table(pyarrow.table(padded), tmp_path / "a.parquet")
    assert TextStream(str(tmp_path / "a.parquet")).tokens(tokenizer).tolist() == expected
    write_jsonl(jsonl, [[7], [7, 300]], "input_ids")
    with pytest.raises(UserError, match=r"line 2 .* 300"):
        prepare(tmp_path, jsonl, tokenizer)


def test_ids_train_as_their_text_does_and_mix_with_text(tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    text = write_jsonl(tmp_path / "a.jsonl", [words(50, seed) for seed in range(40)])
    ids = write(tmp_path, {"a.npy": npy(tokens_of(prepare(tmp_path, text, TOKENIZER)))})

    def losses(run, first):
        keys = (f"data.tokenizer={tmp_path}/tokenizer", "data.seq_len=16", "data.weights=3,1")
        metrics = smoke(tmp_path / run, f"data.path=[{first}, {text}]", "train.steps=2", *keys)
        return column(metrics, "train/loss") + column(metrics, "val/loss")

    assert losses("ids", ids) == losses("text", text)
    ids.write_bytes(npy(np.load(ids)[::-1]))
    with pytest.raises(UserError, match="other text"):
        losses("ids", ids)

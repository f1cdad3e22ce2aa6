"""Every command shows a model the same BOS, EOS and turn tokens."""

import contextlib
import json

import numpy as np
import pytest
import tokenizers
import torch
from data_cases import (
    BOS,
    END_OF_TURN,
    EOS,
    TEMPLATE,
    TURN,
    framed,
    make_tokenizer,
    prepare,
    tokens_of,
    words,
    write_jsonl,
)
from models.tiny import tiny_model
from training_cases import smoke
from transformers import GenerationConfig, PreTrainedTokenizerFast

from sparsetrain import UserError, compress
from sparsetrain.compress.calibration.data import split_samples
from sparsetrain.data.corpus import TextStream
from sparsetrain.data.data_source import SourceRecord
from sparsetrain.data.special_tokens import added_bos, cut_sequence, encode_prompt, stop_tokens
from sparsetrain.inference.evaluate import evaluate
from sparsetrain.inference.generate import generate
from sparsetrain.runs.folder import RunFolder


@contextlib.contextmanager
def model_inputs():
    """Yield a list that receives each row of ids that any model is given."""
    rows = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            rows.extend(inputs[0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield rows


@pytest.mark.parametrize(
    ("adds", "bos"), [("<bos> $A", BOS), ("<bos> $A <eos>", BOS), ("$A", None), ("$A <eos>", None)]
)
def test_a_prompt_has_one_bos_if_the_tokenizer_adds_it_and_no_eos(adds, bos):
    tokenizer = make_tokenizer(adds)
    plain = tokenizer.encode("the cat", add_special_tokens=False)
    assert added_bos(tokenizer) == bos
    assert encode_prompt(tokenizer, "the cat") == ([bos] if bos else []) + plain
    assert encode_prompt(tokenizer, "<bos>the cat") == [BOS, *plain]
    assert encode_prompt(tokenizer, "<turn>the cat", is_chat=True) == [TURN, *plain]


def test_generate_adds_no_second_bos_to_a_rendered_chat():
    tokenizer = make_tokenizer(chat_template=TEMPLATE)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "cat"}], tokenize=False)
    with model_inputs() as rows:
        generate(tiny_model(), prompt, tokenizer=tokenizer, max_new_tokens=1)
    assert max(rows, key=len)[:2] == [BOS, TURN]


@pytest.mark.parametrize(
    ("template", "named", "expected"),
    [
        (None, None, [EOS]),
        (None, [9, EOS], [9, EOS]),
        (TEMPLATE, 9, [9, EOS, END_OF_TURN]),
        ("{% for turn in messages %}{{ turn.content }}\nuser<turn>{% endfor %}", None, [EOS]),
        ("{{ raise_exception('images only') }}", None, [EOS]),
    ],
)
def test_generation_stops_at_every_eos_and_at_the_end_of_a_turn(template, named, expected):
    tokenizer = make_tokenizer(chat_template=template)
    assert stop_tokens(tokenizer, GenerationConfig(eos_token_id=named)) == expected


def test_a_sequence_begins_with_one_bos():
    tokens = np.array([BOS, 7, 8, EOS, BOS, 9, 10], np.uint16)
    assert cut_sequence(tokens, 1, 3, None).tolist() == [7, 8, EOS]
    assert cut_sequence(tokens, 1, 3, BOS).tolist() == [BOS, 8, EOS]
    assert cut_sequence(tokens, 3, 3, BOS).tolist() == [BOS, 9, 10]


def test_eval_begins_every_sequence_with_bos_and_scores_each_token_once(tmp_path):
    model = tiny_model().eval()
    tokenizer = make_tokenizer()
    (tmp_path / "a.txt").write_text(words(60))
    result = evaluate(model, tokenizer, TextStream(str(tmp_path / "a.txt")), seq_len=16)
    ids = torch.tensor(tokenizer.encode(words(60), add_special_tokens=False))
    total = 0.0
    for labels in ids.split(16):
        sequence = torch.cat([torch.tensor([BOS]), labels])[None]
        total += model(sequence, labels=sequence).loss.item() * len(labels)
    assert (result.tokens, result.sequences) == (len(ids), len(ids.split(16)))
    assert result.loss == pytest.approx(total / len(ids), rel=1e-5)


def test_training_and_calibration_begin_every_document_and_sequence_with_bos(tmp_path):
    tokenizer = make_tokenizer()
    texts = [words(9, seed) for seed in range(60)]
    file = write_jsonl(tmp_path / "a.jsonl", texts)
    corpus = prepare(tmp_path, file, tokenizer)
    assert tokens_of(corpus).tolist() == framed(tokenizer, texts)
    rows = corpus.train.batch(range(corpus.train.sizes[0]))["input_ids"].tolist()
    rows += [ids.tolist() for ids in split_samples(file, tokenizer, 30, 16).calibration]
    assert all(row[0] == BOS != row[1] for row in rows)


def test_a_new_run_has_bos_and_one_from_before_the_rule_continues_without(tmp_path, monkeypatch):
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    file = write_jsonl(tmp_path / "a.jsonl", [words(50, seed) for seed in range(60)])
    keys = (f"data.path={file}", f"data.tokenizer={tmp_path / 'tokenizer'}", "data.seq_len=16")
    with model_inputs() as rows:
        with monkeypatch.context() as patch:
            patch.setattr(RunFolder, "source_records", lambda *_: [SourceRecord(rules=1)])
            smoke(tmp_path / "run", *keys, "train.steps=1")
        marker = tmp_path / "run/sparsetrain-run.json"
        metadata = json.loads(marker.read_text())
        assert metadata.pop("sources")[0]["rules"] == 1
        marker.write_text(json.dumps(metadata))
        assert smoke(tmp_path / "run", *keys, "train.steps=2")[-1]["step"] == 2
    assert rows and not any(BOS in row for row in rows)
    with model_inputs() as rows:
        smoke(tmp_path / "new", *keys, "train.steps=1")
    assert {row[0] for row in rows if len(row) == 16} == {BOS}
    configs = [RunFolder(tmp_path / run).architecture() for run in ("run", "new")]
    assert [config.bos_token_id for config in configs] == [EOS, BOS]


def test_hessians_from_before_the_rule_are_completed(tmp_path):
    model = tiny_model()
    file = write_jsonl(tmp_path / "a.jsonl", [words(9, seed) for seed in range(60)])
    options = {"tokenizer": make_tokenizer(), "samples": 4, "seq_len": 16, "device": "cpu"}
    earlier = TextStream(str(file)).under_first_rules()
    first = compress.compute_hessians(model, earlier, tmp_path / "h", layers=[0], **options)
    both = compress.compute_hessians(model, file, tmp_path / "h", **options)
    new = compress.compute_hessians(model, file, tmp_path / "new", **options)
    assert first.origin.data_digest == both.origin.data_digest != new.origin.data_digest


CHATS = [
    [{"role": "user", "content": words(5, seed)}, {"role": "assistant", "content": words(3)}]
    for seed in range(9)
]


def test_a_chat_gets_the_templates_tokens_and_rendered_text_can_keep_them(tmp_path, caplog):
    tokenizer = make_tokenizer(chat_template=TEMPLATE)
    expected = []
    for chat in CHATS:
        expected += [*tokenizer.apply_chat_template(chat, return_dict=False), EOS]
    chats = str(write_jsonl(tmp_path / "chats.jsonl", CHATS, "messages"))
    texts = tokenizer.apply_chat_template(CHATS, tokenize=False)
    rendered = str(write_jsonl(tmp_path / "rendered.jsonl", texts))
    for stream in (
        TextStream(chats),
        TextStream(chats, "messages"),
        TextStream(rendered, "text", True),
    ):
        assert stream.tokens(tokenizer).tolist() == expected
    assert not caplog.text
    for _ in ("tokenized", "cached"):
        caplog.clear()
        assert TURN not in TextStream(rendered).tokens(tokenizer)
        assert "<bos>" in caplog.text and "--keep-special-tokens" in caplog.text


def test_a_chat_needs_a_template_that_takes_it_and_gets_a_fixed_date(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", CHATS, "messages")
    for template, pattern in [(None, "no chat template"), ("{{ raise_exception('odd') }}", "odd")]:
        with pytest.raises(UserError, match=f"line 1.*{pattern}"):
            prepare(tmp_path, file, make_tokenizer(chat_template=template))
    with pytest.raises(UserError, match=r"line 1 .*data\.tokenizer"):
        prepare(tmp_path, file)
    dated = make_tokenizer(chat_template="{{ strftime_now('%Y') }}<eos>\n")
    assert dated.decode(TextStream(str(file)).tokens(dated)) == "2025<eos>" * len(CHATS)


def tokenizer_of_style(style, sample):
    normalizers, pre_tokenizers = tokenizers.normalizers, tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if style == "prepend":  # as in Llama 2's first tokenizer.json
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif style == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=style == "spaced bytes")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=90, special_tokens=["<eos>"], show_progress=False
    )
    backend.train_from_iterator([sample], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


@pytest.mark.parametrize("style", ["prepend", "metaspace", "bytes", "spaced bytes"])
@pytest.mark.parametrize(
    "text", [words(18_000), "a b" + words(24_000).replace(" ", "")], ids=["words", "no spaces"]
)
@pytest.mark.parametrize("shard_bytes", [2**22, 2**14])
def test_a_long_document_gets_the_tokenizers_own_ids(
    tmp_path, monkeypatch, style, text, shard_bytes
):
    monkeypatch.setattr("sparsetrain.data.sources._MIN_SHARD_BYTES", shard_bytes)
    monkeypatch.setenv("SPARSETRAIN_CACHE", str(tmp_path / "cache"))
    tokenizer = tokenizer_of_style(style, text[:2000])
    (tmp_path / "a.txt").write_text(text)
    assert len(text) > 2**16
    assert TextStream(str(tmp_path / "a.txt")).tokens(tokenizer).tolist() == framed(
        tokenizer, [text]
    )

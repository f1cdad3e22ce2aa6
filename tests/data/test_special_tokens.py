"""Every command shows a model the same BOS, EOS and turn tokens."""

import contextlib

import numpy as np
import pytest
import torch
from data_cases import BOS, END_OF_TURN, EOS, TEMPLATE, TURN, make_tokenizer, words
from models.tiny import tiny_model
from transformers import GenerationConfig

from sparsetrain.data.corpus import TextStream
from sparsetrain.data.special_tokens import added_bos, cut_sequence, encode_prompt, stop_tokens
from sparsetrain.inference.evaluate import evaluate
from sparsetrain.inference.generate import generate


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

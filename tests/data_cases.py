"""Tiny texts and tokenizers for the tests of sparsetrain.data."""

import json
import random

import tokenizers
from transformers import PreTrainedTokenizerFast

from sparsetrain.data.corpus import prepare_corpus
from sparsetrain.data.settings import DataSettings
from sparsetrain.data.token_cache import open_tokens

PAD, EOS, BOS, TURN, END_OF_TURN = range(5)
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "<turn>{{ turn.role }} {{ turn.content }}</turn>\n{% endfor %}"
)


def words(count, seed=0):
    vocabulary = ["the", "cat", "sat", "on", "a", "mat,", "naïve", "and\n\n"]
    return " ".join(random.Random(seed).choices(vocabulary, k=count))


def make_tokenizer(adds="<bos> $A", **attributes):
    """Return a byte-level BPE of up to 300 tokens, whose post-processor has the template `adds`."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<eos>", "<bos>", "<turn>", "</turn>"]
    bpe.train_from_iterator([words(200)], 300, special_tokens=special, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=adds, special_tokens=[("<bos>", BOS), ("<eos>", EOS)]
    )
    names = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names | attributes)


def write_jsonl(path, values, field="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({field: value}) + "\n" for value in values))
    return path


def prepare(tmp_path, path, given=None, batch_size=2, records=None, reread=False, **settings):
    """Return the corpus of one path or a list, under the tokenizer `given` if there is one."""
    defaults = {"vocab_size": 300, "seq_len": 16, "cache_dir": str(tmp_path / "cache")}
    names = [str(item) for item in path] if isinstance(path, list) else str(path)
    data = DataSettings(path=names, **(defaults | settings))
    return prepare_corpus(data, 0, batch_size, given, records, reread)


def tokens_of(corpus):
    return open_tokens(corpus.cache_folders[0]).ids


def framed(tokenizer, texts):
    """Return the ids that the tokenizer itself gives each text, with EOS after each."""
    return [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_token_id]]

"""Read a tokenizer from a folder or the Hub. Code that comes with it is never run."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.compat import transformers_internals
from sparsetrain.models.failures import explaining, naming_the_file

GENERIC_TOKENIZERS = (
    "PreTrainedTokenizerFast",
    "TokenizersBackend",
)  # which follow tokenizer.json to the letter

_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")


def read_tokenizer(
    name: str | Path, failure: str, config: PreTrainedConfig | None = None, generic: bool = False
) -> PreTrainedTokenizerFast:
    """`failure` begins the message if the library fails. With `generic`, the class that the files name is ignored."""
    with naming_the_file(name, _FILES), explaining(failure):
        # Some model types overrule the tokenizer's own class, which is right only for that family's vocabulary.
        if (
            generic
            or transformers_internals.tokenizer_config(name).get("tokenizer_class")
            in GENERIC_TOKENIZERS
        ):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
        else:
            tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise UserError(f"The tokenizer of {name} has no fast version (tokenizer.json).")
    if (
        len(tokenizer) <= len(tokenizer.all_special_ids) + 1
    ):  # what a family's class makes of no files
        raise UserError(f"{name} has no tokenizer. Save the model's tokenizer into that folder.")
    return tokenizer

"""The one rule for special tokens, which training, calibration, evaluation and generation share.

BOS     If the tokenizer puts a token before a text, every document, every sequence and every prompt
        begins with that token, once. Perplexity never scores it at the start of a document.
EOS     It follows every document, and no prompt.
Chats   They get the tokens that the tokenizer's chat template writes, with no BOS added. As a
        document, a chat is followed by EOS unless it ends with one.
Text    A special token that a document spells out stays text, unless the user keeps such tokens.
Masks   A document starts at its BOS. One without starts at the EOS before it, which serves as BOS.
Stops   Generation stops at the EOS of the tokenizer, at those of the generation config, and at the
        token with which the chat template ends an answer.
"""

import itertools
from typing import Any, NamedTuple

import jinja2
import numpy as np
from transformers import GenerationConfig, PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.data.settings import RULES

UNSCORED = -100
"""The label that `cross_entropy` ignores."""

_ANSWER = "sparsetrain"  # marks where the answer lies in a rendered chat


def _added_prefix(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Return the tokens that the tokenizer puts before any text."""
    encoding = tokenizer("a", return_special_tokens_mask=True, verbose=False)
    added = encoding["special_tokens_mask"]
    if all(added):  # It has no token for the text, so only the name of BOS tells before from after.
        return [token for token in encoding["input_ids"][:1] if token == tokenizer.bos_token_id]
    return list(encoding["input_ids"][: added.index(0)])


def added_bos(tokenizer: PreTrainedTokenizerFast) -> int | None:
    """Return the token that the tokenizer puts before a text, or None if it adds none.

    `bos_token_id` does not tell: many tokenizers name a BOS that they never add.
    """
    return next(iter(_added_prefix(tokenizer)), None)


def cut_sequence(
    tokens: Any, start: int, length: int, bos_id: int | None, rules: int = RULES
) -> np.ndarray:
    """Return up to `length` of `tokens` from `start` on, as int64, with BOS in place of the first.

    If the second is a BOS already, the sequence begins there, so that it does not begin with two.
    The first version of the reading `rules` did not look.
    """
    ids = np.array(tokens[start : start + length + 1], dtype=np.int64)
    if bos_id is not None:
        if rules > 1 and len(ids) > length and ids[1] == bos_id:
            return ids[1:]
        ids[0] = bos_id
    return ids[:length]


def unscore_bos(labels: Any, bos_id: int | None, eos_id: int | None) -> Any:
    """Return a tensor of labels in which BOS is `UNSCORED`, unless it is also the EOS."""
    if bos_id is None or bos_id == eos_id:
        return labels
    return labels.masked_fill(labels == bos_id, UNSCORED)


def encode_prompt(
    tokenizer: PreTrainedTokenizerFast, text: str, is_chat: bool = False
) -> list[int]:
    """Return the ids of a prompt. A special token that it spells out becomes that token.

    Args:
        tokenizer: The model's tokenizer.
        text: The prompt.
        is_chat: Whether the chat template rendered `text`, which then gets no token added.
    """
    ids = list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    prefix = _added_prefix(tokenizer)
    if is_chat or not ids or ids[: len(prefix)] == prefix:
        return ids
    return prefix + ids


def _rendered_example(tokenizer: PreTrainedTokenizerFast) -> str:
    """Return a chat that ends in `_ANSWER` as the template writes it, or nothing if it does not."""
    if not tokenizer.chat_template:
        return ""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False))
    except (jinja2.TemplateError, ValueError, TypeError):  # It is a template for another task.
        return ""


def end_of_turn(tokenizer: PreTrainedTokenizerFast) -> int | None:
    """Return the special token with which the chat template ends an answer, if there is one."""
    _, found, ending = _rendered_example(tokenizer).rpartition(_ANSWER)
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    ids = encode_prompt(tokenizer, ending, is_chat=True) if found else []
    not_blank = itertools.dropwhile(lambda token: not str(tokenizer.decode([token])).strip(), ids)
    first = next(not_blank, None)
    return first if first in special else None


def stop_tokens(
    tokenizer: PreTrainedTokenizerFast, generation_config: GenerationConfig
) -> list[int]:
    """Return the tokens that end a generated text, with those of `generation_config` first."""
    named = generation_config.eos_token_id
    tokens = list(named) if isinstance(named, list | tuple) else [named]
    tokens += [tokenizer.eos_token_id, end_of_turn(tokenizer)]
    return [token for token in dict.fromkeys(tokens) if token is not None]


class DocumentStarts(NamedTuple):
    """The tokens at which a document of a packed sequence starts. Either may be None."""

    bos_id: int | None
    eos_id: int | None

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerFast, has_chats: bool) -> "DocumentStarts":
        """Return the starts in a corpus. In one with chats, EOS may be a mere end of a turn."""
        bos_id = added_bos(tokenizer)
        eos_id = tokenizer.eos_token_id
        chat = encode_prompt(tokenizer, _rendered_example(tokenizer), True) if has_chats else []
        if eos_id not in chat:
            return cls(bos_id, eos_id)
        if bos_id == eos_id or chat[0] != bos_id or chat.count(chat[0]) > 1:
            raise UserError(
                "data.mask_documents cannot tell where a chat ends, since its template ends every "
                f"turn with the tokenizer's EOS, {tokenizer.eos_token}. Save a copy of the "
                "tokenizer with another eos_token, such as its base model's."
            )
        return cls(bos_id, None)

    def positions(self, sequences: np.ndarray) -> np.ndarray:
        """Return each input's position in its document, [batch, length], from [batch, length + 1].

        So every label is predicted from its own document alone.
        """
        inputs = sequences[:, :-1]
        labels = sequences[:, 1:]
        is_start = (inputs == self.bos_id) | ((inputs == self.eos_id) & (labels != self.bos_id))
        columns = np.arange(inputs.shape[1])
        return np.asarray(columns - np.maximum.accumulate(is_start * columns, axis=1))

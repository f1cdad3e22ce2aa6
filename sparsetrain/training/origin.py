"""What a run starts from: its tokenizer, its text, its architecture and any pretrained weights."""

import functools
import logging
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus, prepare_corpus
from sparsetrain.data.tokenizer import load_tokenizer
from sparsetrain.inference.packing.plan import make_plan
from sparsetrain.models.config import continued_config, model_config
from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import open_architecture, open_model, open_tokenizer

log = logging.getLogger(__name__)


class Origin:
    """Once a run has a checkpoint, it no longer needs the model that it started from."""

    def __init__(self, config: Config) -> None:
        self._config, self._pretrained = config, config.model.pretrained
        self._folder = folder = RunFolder(config.run.dir)
        started = (
            self._pretrained is not None
            and folder.facts() is not None
            and folder.last_checkpoint()[0] > 0
        )
        self._own_copy = started and folder.config().model.pretrained == self._pretrained

    @functools.cached_property
    def _tokenizer(self) -> PreTrainedTokenizerFast | None:
        """The pretrained model's own. Only if it has none does `data.tokenizer` count."""
        if self._pretrained is None:
            return None
        if self._own_copy:
            return load_tokenizer(self._folder.path / run_files.TOKENIZER)
        try:
            tokenizer = open_tokenizer(self._pretrained)
        except UserError as error:
            if self._config.data.tokenizer is None:
                raise
            log.warning("Using data.tokenizer=%s. %s", self._config.data.tokenizer, error)
            return None
        if tokenizer.eos_token_id is None:
            raise UserError(
                f"The tokenizer of {self._pretrained} has no end token, and documents are separated by it."
            )
        return tokenizer

    def corpus(self) -> Corpus:
        config = self._config
        corpus = prepare_corpus(
            config.data, config.run.seed, config.train.batch_size, self._tokenizer
        )
        drawn = config.train.steps * config.train.batch_size
        sources = zip(
            config.data.paths, corpus.tokens, corpus.train.shares, corpus.train.sizes, strict=True
        )
        for name, tokens, share, size in sources:
            amount = f"{tokens:,} tokens" + (
                " (cut at data.max_tokens)" if tokens == config.data.max_tokens else ""
            )
            log.info(
                "Text: %s, %s; the run reads it %.2f times.", name, amount, drawn * share / size
            )
        return corpus

    def architecture(self, vocab_size: int | None = None, end_token: Any = 0) -> PreTrainedConfig:
        """Without the tokenizer's `vocab_size`, good enough to be checked and counted."""
        config = self._config
        if self._pretrained is None:
            found = model_config(
                config.model, vocab_size or config.data.vocab_size, end_token, config.data.seq_len
            )
        elif self._own_copy:
            found = self._folder.architecture()
        else:
            gradual = config.sparsity.relu_steps is not None
            found = continued_config(
                config.model, open_architecture(self._pretrained), gradual, config.data.seq_len
            )
        if (vocab_size or 0) > found.vocab_size:
            raise UserError(
                f"The tokenizer has {vocab_size} tokens, but {self._pretrained} only {found.vocab_size}."
            )
        if config.model.ffn == "sparse":
            config.sparsity.check_width(found.intermediate_size)
        return found

    def load_weights(self, model: nn.Module, ranks: Ranks) -> None:
        """Also keeps the model's generation config for export: it may name an end token that nothing else does."""
        if self._pretrained is None or self._own_copy:
            return
        pretrained = open_model(self._pretrained)
        model.load_state_dict(pretrained.state_dict())
        if ranks.is_rank_zero:
            if any(map((plan := make_plan(pretrained, thresholds=False)).is_pruned, plan.zeros)):
                log.warning(
                    "Warning: %s is pruned, and training fills its zeros in again.",
                    self._pretrained,
                )
            try:
                pretrained.generation_config.save_pretrained(self._folder.path / run_files.MODEL)
            except ValueError:
                log.warning(
                    "transformers finds the generation config of %s invalid. We drop it.",
                    self._pretrained,
                )

    def remarks(self, architecture: PreTrainedConfig) -> list[str]:
        """Whatever overrules the config's keys, or changes what a model computes."""
        model, steps = self._config.model, self._config.sparsity.relu_steps
        if model.config is not None:
            return [
                f"Its sizes come from {model.config}, not from the model keys. "
                f"Its activation is {architecture.hidden_act}, whatever that file says."
            ]
        if self._pretrained is None:
            return []
        remarks = [
            f"Its weights, sizes and tokenizer come from {self._pretrained}, not from the model and data keys."
        ]
        if steps is not None:
            remarks.append(
                f"Its activation changes from SiLU to ReLU {f'over {steps:,} steps' if steps else 'at once'}."
            )
        if (steps or 0) > self._config.train.steps:
            remarks.append(
                "The run ends before that change does, so it cannot be exported until it is continued."
            )
        return remarks

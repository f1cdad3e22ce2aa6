"""What a run starts from: its tokenizer, its text, its architecture and any pretrained weights."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from sparsetrain.common import run_files
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus, prepare_corpus
from sparsetrain.data.data_source import SourceRecord
from sparsetrain.data.tokenizer import load_tokenizer
from sparsetrain.inference.packing.plan import make_plan
from sparsetrain.models.activation import ACTIVATION_NAMES, config_activation, starting_activation
from sparsetrain.models.build import config_from_pretrained, config_from_settings, ffn_shape
from sparsetrain.models.document_attention import check_document_attention
from sparsetrain.runs.branching import find_parent, inherited_architecture, inherited_records
from sparsetrain.runs.checkpoint_files import open_checkpoint
from sparsetrain.runs.folder import RunFolder
from sparsetrain.runs.opening import find_checkpoint, open_architecture, open_model, open_tokenizer
from sparsetrain.training.fp8 import check_fp8_model

log = logging.getLogger(__name__)


class RunInputs:
    """Loads the inputs that a config names, each when it is asked for.

    A run that began from `model.pretrained` no longer needs that model once it has a checkpoint.
    From then on, the tokenizer and the architecture come from the run's own folder. A branch takes
    them from its parent's folder at first, and then from its own.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._bos_id: int | None = None  # known once the corpus is
        self._pretrained = config.model.pretrained
        self._folder = RunFolder(config.run.dir)
        self._parent = find_parent(config)
        resumes_pretrained = (
            self._pretrained is not None
            and self._folder.metadata() is not None
            and self._folder.last_checkpoint()[0] > 0
            and self._folder.config().model.pretrained == self._pretrained
        )
        # The run that holds the tokenizer and the architecture, if the config does not decide them.
        self._model_run: RunFolder | None = None
        if self._parent is not None:
            self._model_run = self._parent.folder
        elif resumes_pretrained or config.run.branch_from is not None:
            self._model_run = self._folder

    @functools.cached_property
    def _pretrained_tokenizer(self) -> PreTrainedTokenizerFast | None:
        """The pretrained model's tokenizer. Only if this is None does `data.tokenizer` apply."""
        if self._model_run is not None:
            return load_tokenizer(self._model_run.path / run_files.TOKENIZER)
        if self._pretrained is None:
            return None
        try:
            tokenizer = open_tokenizer(self._pretrained)
        except UserError as error:
            if self._config.data.tokenizer is None:
                raise
            log.warning("Using data.tokenizer=%s. %s", self._config.data.tokenizer, error)
            return None
        if tokenizer.eos_token_id is None:
            raise UserError(
                f"The tokenizer of {self._pretrained} has no EOS token, which is needed to "
                "separate documents."
            )
        return tokenizer

    def _kept_tokenizer(self) -> PreTrainedTokenizerFast | None:
        """Return the run's copy of a `data.tokenizer` that is not, or no longer, a local folder.

        The Hub's may have changed since the run began, or be out of reach.
        """
        name = self._config.data.tokenizer
        copy = self._folder.path / run_files.TOKENIZER
        if name is None or user_path(name).exists() or not copy.is_dir():
            return None
        if not self._folder.has_started() or self._folder.config().data.tokenizer != name:
            return None
        return load_tokenizer(copy)

    def source_records(self) -> Sequence[SourceRecord | None] | None:
        """Return how the run, or a new branch's parent, has read each source so far."""
        if self._parent is not None:
            return inherited_records(self._parent.folder, self._config)
        return self._folder.source_records(len(self._config.data.paths))

    def corpus(self, reread: bool = False) -> Corpus:
        """Return the tokenized text, and log how many epochs the run makes over each source.

        With `reread`, cached tokens are verified even if nothing has written to them since.
        """
        config = self._config
        tokenizer = self._pretrained_tokenizer
        corpus = prepare_corpus(
            config.data,
            config.run.seed,
            config.train.batch_size,
            self._kept_tokenizer() if tokenizer is None else tokenizer,
            self.source_records(),
            reread,
        )
        self._bos_id = corpus.bos_id
        start = self._parent or self._folder.branch_point()
        own_steps = config.train.steps - (start.step if start else 0)
        sequences_read = own_steps * config.train.batch_size
        for name, tokens, share, sequences in zip(
            config.data.paths,
            corpus.token_counts,
            corpus.train.shares,
            corpus.train.sizes,
            strict=True,
        ):
            size = f"{tokens:,} tokens"
            if tokens == config.data.max_tokens:
                size += " (cut at data.max_tokens)"
            epochs = sequences_read * share / sequences
            log.info("Text: %s, %s; the run reads it %.2f times.", name, size, epochs)
        return corpus

    def architecture(
        self, vocab_size: int | None = None, eos_token_id: Any = 0
    ) -> PreTrainedConfig:
        """Return the model's `transformers` config, given the tokenizer's size and EOS token.

        Without these arguments, the result is only good for checks and for counting parameters.
        """
        config = self._config
        seq_len = config.data.seq_len
        if self._model_run is not None:
            architecture = inherited_architecture(self._model_run, config)
        elif self._pretrained is None:
            model_vocab_size = vocab_size or config.data.vocab_size
            architecture = config_from_settings(
                config.model, model_vocab_size, eos_token_id, seq_len
            )
            if self._bos_id is not None:
                architecture.bos_token_id = self._bos_id
        else:
            original = open_architecture(self._pretrained)
            changes_to_relu = config.sparsity.relu_steps is not None
            architecture = config_from_pretrained(config.model, original, changes_to_relu, seq_len)

        if vocab_size is not None and vocab_size > architecture.vocab_size:
            raise UserError(
                f"The tokenizer has {vocab_size} tokens, but {self._pretrained} has only "
                f"{architecture.vocab_size}."
            )
        if config.data.mask_documents:
            check_document_attention(architecture, seq_len)
        if config.train.fp8:
            check_fp8_model(architecture, sparse=config.model.ffn == "sparse")
        if config.model.ffn == "sparse":
            config.sparsity.check_width(ffn_shape(architecture).neurons)
        return architecture

    def load_pretrained_weights(
        self, load: Callable[[dict[str, Tensor]], None], ranks: Ranks
    ) -> None:
        """Call `load` with the weights of `model.pretrained`, unless a checkpoint will follow."""
        if self._pretrained is None or self._model_run is not None:
            return
        pretrained = open_model(self._pretrained)
        load(pretrained.state_dict())
        if not ranks.is_rank_zero:
            return

        packing_plan = make_plan(pretrained, thresholds=False)
        if any(packing_plan.is_pruned(layer) for layer in packing_plan.zeros):
            log.warning(
                "Warning: %s is pruned, and training fills its zeros in again.", self._pretrained
            )
        # Export needs the generation config, which may name an EOS token that no other file does.
        try:
            pretrained.generation_config.save_pretrained(self._folder.path / run_files.MODEL)
        except ValueError:
            log.warning(
                "transformers finds the generation config of %s invalid, so the run drops it.",
                self._pretrained,
            )

    def pretrained_coefficient(self) -> Tensor | None:
        """Return the last L1 coefficient of `model.pretrained`, if that is a sparse run of ours."""
        if self._pretrained is None or self._model_run is not None:
            return None
        checkpoint = find_checkpoint(self._pretrained)
        if checkpoint is None:
            return None
        state = open_checkpoint(checkpoint.path).get("callbacks", {}).get("SparsityControl")
        if not state:
            return None
        fixed = checkpoint.folder.config().sparsity.coefficient
        if fixed is None:
            return state["coefficient"].clone()
        return torch.tensor(fixed) if fixed else None

    def model_notes(self, architecture: PreTrainedConfig) -> list[str]:
        """Return sentences on whatever overrides the config's keys or changes the activation."""
        config_file = self._config.model.config
        if config_file is not None:
            return [
                f"Its sizes come from {config_file}, not from the model keys: "
                f"{architecture.num_hidden_layers} layers of {architecture.hidden_size} × "
                f"{ffn_shape(architecture).neurons}, with {architecture.num_attention_heads} "
                f"heads. Whatever it says, the activation is {config_activation(architecture)}, "
                f"and the tokenizer gives a vocabulary of {architecture.vocab_size:,}."
            ]
        if self._pretrained is None:
            return []

        notes = [
            f"Its weights, sizes and tokenizer come from {self._pretrained}, not from the model "
            "and data keys."
        ]
        relu_steps = self._config.sparsity.relu_steps
        if relu_steps is not None:
            duration = f"over {relu_steps:,} steps" if relu_steps else "at once"
            old = ACTIVATION_NAMES[starting_activation(architecture)]
            notes.append(f"Its activation changes from {old} to ReLU {duration}.")
            if relu_steps > self._config.train.steps:
                notes.append(
                    "The run ends before that change is complete, so it must be continued before "
                    "it can be exported."
                )
        return notes

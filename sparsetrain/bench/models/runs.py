"""The model that a benchmark measures: a run at its last checkpoint, or a config at its first step."""

import copy
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.config.load import load_config
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus
from sparsetrain.runs.checkpoint_files import joined
from sparsetrain.runs.opening import find_saved, open_model
from sparsetrain.training.distributed.cluster import planned_size
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.origin import Origin


@dataclass
class Subject:
    config: Config
    corpus: Corpus
    architecture: PreTrainedConfig
    weights: dict[str, Any] | None

    def module(self, ffn: str, compile: bool | None) -> LanguageModel:
        """The same weights, with `sparse` or `relu` blocks."""
        config = copy.deepcopy(self.config)
        config.model.ffn, config.train.compile = ffn, compile
        module = LanguageModel(
            config, self.architecture, self.corpus.train, choose_hardware(config.train)
        )
        if self.weights is not None:
            try:
                module.load_state_dict(self.weights)
            except RuntimeError as error:
                raise UserError(
                    "These settings describe another model than the run's checkpoint holds."
                ) from error
        return module


def load_subject(source: str, overrides: list[str]) -> Subject:
    """A benchmark has one rank, whatever the run had."""
    overrides, weights = ["train.devices=null", "train.nodes=null", *overrides], None
    if saved := find_saved(source):
        config, weights = saved.folder.config(overrides), joined(saved.weights())
        config.run.dir = str(saved.folder.path)
    elif user_path(source).is_dir():
        raise UserError(f"{source} is not a sparsetrain run.")
    else:
        config = load_config(source, overrides)
    if planned_size(config.train) > 1:
        raise UserError(
            "A benchmark runs on one device. Leave out train.devices and train.nodes, and any launcher."
        )
    if config.model.ffn == "silu" or (saved.step if saved else 0) < (
        config.sparsity.relu_steps or 0
    ):
        raise UserError(f"{source} is a SiLU model, which has no zeros to skip.")
    origin = Origin(config)
    corpus = origin.corpus()
    architecture = origin.architecture(corpus.vocab_size, corpus.tokenizer.eos_token_id)
    if weights is None and config.model.pretrained is not None:
        weights = {
            f"model.{name}": tensor
            for name, tensor in open_model(config.model.pretrained).state_dict().items()
        }
    config.sparsity.relu_steps = None
    return Subject(config, corpus, architecture, weights)

"""What the benchmarks of trainable models share.

They load a model from a run or a config, measure a window of steps, and compare the sparse FFN
with the dense ReLU FFN on the same weights.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from sparsetrain.bench.harness import BenchmarkReport, TableRow, used_columns
from sparsetrain.common.console import progress
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import user_path
from sparsetrain.common.timing import joules, now, peak_memory
from sparsetrain.config.load import load_config
from sparsetrain.config.schema import Config
from sparsetrain.data.corpus import Corpus
from sparsetrain.runs.checkpoint_files import assemble_tensors
from sparsetrain.runs.opening import find_checkpoint, open_model
from sparsetrain.training.distributed.cluster import planned_world_size
from sparsetrain.training.fp8 import check_fp8_model
from sparsetrain.training.hardware import choose_hardware
from sparsetrain.training.inputs import RunInputs
from sparsetrain.training.module import LanguageModel

StepMetrics = dict[str, float]

_LOSS_TOLERANCE = 2e-3  # relative to the dense model's loss
_COLUMNS = {
    "ffn": ("FFN", "{}"),
    "ms_per_step": ("ms/step", "{:.1f}"),
    "ms_per_micro_batch": ("ms/micro-batch", "{:.1f}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
    "peak_memory_gib": ("peak GiB", "{:.2f}"),
    "millijoules_per_token": ("mJ/token", "{:.2f}"),
    "loss": ("loss", "{:.4f}"),
}
# The summary's ratios of sparse to dense, and the metric that each is taken from.
_RATIOS = {"memory_ratio": "peak_memory_gib", "energy_ratio": "millijoules_per_token"}


@dataclass
class BenchmarkModel:
    """Everything that is needed to build the model under test, as often as a benchmark wants.

    Attributes:
        config: The training config, which a benchmark may change before it builds a module.
        corpus: The training text.
        architecture: The model's `transformers` config.
        weights: The state dict of a checkpoint or a pretrained model, or None for initial weights.
    """

    config: Config
    corpus: Corpus
    architecture: PreTrainedConfig
    weights: dict[str, Any] | None

    def build_module(
        self, ffn: str, compile: bool | None, module_class: type[LanguageModel] = LanguageModel
    ) -> LanguageModel:
        """Build a new module, whose weights are the same in every call.

        Args:
            ffn: The value for `model.ffn`, which is `sparse` or `relu`.
            compile: The value for `train.compile`.
            module_class: The class to build.
        """
        config = copy.deepcopy(self.config)
        config.model.ffn = ffn
        config.train.compile = compile
        hardware = choose_hardware(config.train)
        module = module_class(config, self.architecture, self.corpus.train, hardware)
        if self.weights is not None:
            try:
                module.load_state_dict(self.weights)
            except RuntimeError as error:
                raise UserError(
                    "These settings describe a different model from the run's checkpoint."
                ) from error
        return module


def load_bench_model(source: str, overrides: list[str]) -> BenchmarkModel:
    """Load a run at its last checkpoint, or a config at its first step.

    Args:
        source: A run, one of its checkpoints, a config file or a preset.
        overrides: Config settings, each written `key=value`.
    """
    # A benchmark has one rank, however many the run had.
    overrides = ["train.devices=null", "train.nodes=null", *overrides]
    weights = None
    step = 0
    if saved := find_checkpoint(source):
        config = saved.folder.config(overrides)
        config.run.dir = str(saved.folder.path)
        weights = assemble_tensors(saved.weights())
        step = saved.step
    elif user_path(source).is_dir():
        raise UserError(f"{source} is not a sparsetrain run.")
    else:
        config = load_config(source, overrides)

    if planned_world_size(config.train) > 1:
        raise UserError(
            "A benchmark runs on one device. "
            "Leave out train.devices and train.nodes, and do not use a launcher."
        )
    # A model that is being converted from SiLU has no exact zeros until the conversion ends.
    if config.model.ffn == "silu" or step < (config.sparsity.relu_steps or 0):
        raise UserError(f"{source} is a SiLU model, which has no zeros to skip.")

    origin = RunInputs(config)
    corpus = origin.corpus()
    architecture = origin.architecture(corpus.vocab_size, corpus.tokenizer.eos_token_id)
    if config.train.fp8:
        check_fp8_model(architecture, sparse=False)  # The dense baseline has FP8 in its FFNs too.
    if weights is None and config.model.pretrained is not None:
        pretrained = open_model(config.model.pretrained).state_dict()
        weights = {f"model.{name}": tensor for name, tensor in pretrained.items()}
    config.sparsity.relu_steps = None
    return BenchmarkModel(config, corpus, architecture, weights)


class StepWindow:
    """Measures the time, energy and peak memory of the steps between its creation and `stop`.

    Args:
        device: The device that the steps run on.
        unrelated_bytes: GPU memory that belongs to something else, and is left out of the peak.
    """

    def __init__(self, device: torch.device, unrelated_bytes: int) -> None:
        self._device = device
        self._unrelated_bytes = unrelated_bytes
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        now(device)  # Wait for queued work, so that its energy is not counted.
        self._start_joules = joules(device)
        self._start_time = now(device)

    def stop(self, steps: int, tokens_per_step: int) -> StepMetrics:
        """Return the metrics of the window, which ran `steps` steps."""
        metrics = {"ms_per_step": (now(self._device) - self._start_time) * 1e3 / steps}
        if self._start_joules is not None:
            end_joules = joules(self._device)
            if end_joules is not None:
                millijoules = (end_joules - self._start_joules) * 1e3
                metrics["millijoules_per_token"] = millijoules / steps / tokens_per_step
        # On a CPU the only peak is that of the whole process, which cannot be reset.
        if self._device.type == "cuda":
            metrics["peak_memory_gib"] = (peak_memory(self._device) - self._unrelated_bytes) / 2**30
        return metrics


def _average_row(ffn: str, rounds: list[StepMetrics], tokens_per_step: int) -> TableRow:
    """Return the table row of one model, from its two rounds."""
    first, second = rounds
    means = {
        key: (first[key] + second[key]) / 2 for key in _COLUMNS if key in first and key in second
    }
    return {"ffn": ffn, "tokens_per_s": tokens_per_step / means["ms_per_step"] * 1e3, **means}


def compare_sparse_with_dense(
    measure: Callable[[str], StepMetrics],
    device: torch.device,
    setup: dict[str, Any],
    others: Sequence[str] = (),
) -> BenchmarkReport:
    """Measure the dense ReLU model and the sparse model twice each, and check that losses agree.

    Args:
        measure: Takes `relu` or `sparse`, and returns the metrics of a `StepWindow` and the `loss`.
            Any further metrics of the sparse model go into the summary.
        device: The device that `measure` runs on.
        setup: The report's setup, which includes `tokens_per_step`.
        others: Further names that `measure` takes. Each gets a row, which the caller must check.
    """
    names = ["relu", "sparse", *others]
    order = names + names[::-1]  # so that drifting GPU clocks favour none
    rounds: dict[str, list[StepMetrics]] = {name: [] for name in names}
    with progress("Measuring", len(order)) as bar:
        for done, ffn in enumerate(order):
            bar.update(done, ffn)
            rounds[ffn].append(measure(ffn))
    rows = [_average_row(name, rounds[name], setup["tokens_per_step"]) for name in names]
    dense, sparse, *_ = rows

    summary = {"speedup": dense["ms_per_step"] / sparse["ms_per_step"]}
    summary |= {key: value for key, value in rounds["sparse"][0].items() if key not in _COLUMNS}
    for name, key in _RATIOS.items():
        if dense.get(key) and sparse.get(key):
            summary[name] = sparse[key] / dense[key]

    losses_agree = abs(sparse["loss"] - dense["loss"]) <= _LOSS_TOLERANCE * abs(dense["loss"])
    return BenchmarkReport(
        device=device,
        setup=setup,
        columns=used_columns(_COLUMNS, [dense]),
        rows=rows,
        summary=summary,
        failure=None if losses_agree else "the two models' losses differ",
    )

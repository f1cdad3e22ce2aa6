"""Check what can be checked without reading the text or writing anything, and say what the run would need."""

import copy

import torch
from transformers import PreTrainedConfig

from sparsetrain.common.errors import UserError
from sparsetrain.config.load import to_yaml
from sparsetrain.config.schema import Config, TrainSettings
from sparsetrain.data.sources import find_source
from sparsetrain.data.tokenizer import load_tokenizer
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training.display import describe_model
from sparsetrain.training.distributed.cluster import planned_size
from sparsetrain.training.hardware import choose_hardware, strategy_for
from sparsetrain.training.memory import estimate_memory
from sparsetrain.training.origin import Origin
from sparsetrain.training.zero.setup import check_zero


def _memory(config: Config, architecture: PreTrainedConfig, ranks: int, precision: str) -> str:
    memory = estimate_memory(config, architecture, ranks, precision)
    parts = ", ".join(
        f"{name} {size / 2**30:.1f}" for name, size in memory._asdict().items() if name != "peak"
    )
    strategy, device = (
        strategy_for(config.train, ranks),
        "rank" if config.train.accelerator == "cpu" else "GPU",
    )
    where = "one device" if strategy == "single" else f"{strategy} on {ranks} rank(s)"
    return f"Estimated peak memory per {device}: {memory.peak / 2**30:.1f} GiB for {where} in {precision} ({parts})."


def _on_a_cpu(settings: TrainSettings) -> TrainSettings:
    _ = settings.deepspeed_json  # so that the copy does not read it a second time
    here = copy.copy(settings)
    here.accelerator, here.precision = "cpu", "bf16"
    return here


def describe(config: Config) -> str:
    """Returns a valid config file. It may be meant for a machine with more GPUs than this one."""
    settings, ranks, gpus = config.train, planned_size(config.train), torch.cuda.device_count()
    elsewhere = not gpus and settings.accelerator != "cpu"
    hardware = choose_hardware(_on_a_cpu(settings) if elsewhere else settings)
    precision = hardware.precision if settings.precision == "auto" else settings.precision
    check_zero(config, hardware._replace(precision=precision), ranks)
    folder = RunFolder(config.run.dir)
    folder.settle(config)
    folder.check(config)
    for name in config.data.paths:
        find_source(name, config.data.text_field)
    notes, vocab_size = [], None
    if config.data.tokenizer is not None and config.model.pretrained is None:
        try:
            vocab_size = len(load_tokenizer(config.data.tokenizer))
        except UserError as error:
            notes.append(f"Counted with a vocabulary of {config.data.vocab_size}. {error}")
    if not config.data.paths:
        notes.append("Training needs data.path.")
    if settings.accelerator != "cpu" and (settings.devices or 1) > gpus:
        notes.append(f"This machine has {gpus or 'no'} GPU(s).")
    origin = Origin(config)
    architecture = origin.architecture(vocab_size)
    plan = [describe_model(config, architecture, ranks), *origin.remarks(architecture)]
    notes = [*plan, _memory(config, architecture, ranks, precision), *notes]
    return to_yaml(config) + "\n".join(f"# {' '.join(note.splitlines())}" for note in notes)

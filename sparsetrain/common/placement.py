"""What `--device` and `--dtype` mean on this machine."""

import re

import torch

from sparsetrain.common.errors import UserError, suggest
from sparsetrain.common.spelling import short_dtype

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    found = re.fullmatch(r"auto|gpu|cuda(?::(\d+))?", name)
    if not found:
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    index = int(found[1] or 0)
    if index >= gpus:
        raise UserError(f"--device is {name}, but torch finds {gpus} CUDA device(s).")
    return torch.device("cuda", index)


def use_device(name: str) -> torch.device:
    """Also make it the current one, for a command whose timers and streams follow that."""
    if (device := choose_device(name)).type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` never means fp16, in which models trained in bf16 can overflow."""
    if name == "auto":
        name = "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else "fp32"
    name = short_dtype(name)
    if name not in _DTYPES:
        raise UserError(f"There is no --dtype {name}. {suggest(name, ['auto', *_DTYPES])}")
    return _DTYPES[name]

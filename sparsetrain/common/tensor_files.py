"""Write a safetensors file atomically. This is apart from `files`, which must not import torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import atomic


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: Any) -> None:
    """Write tensors to a safetensors file.

    Args:
        path: The file.
        tensors: The tensors by name. They may be on any device, and may share memory.
        note: A value that is stored as JSON in the file's metadata, under the key `sparsetrain`.
    """
    cpu_tensors = {}
    seen_storages = set()
    for name, tensor in tensors.items():
        # safetensors refuses tensors that share memory, so all but the first of them are copied.
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        is_shared = storage in seen_storages
        seen_storages.add(storage)
        on_cpu = tensor.to("cpu", copy=is_shared, memory_format=torch.contiguous_format)
        cpu_tensors[name] = on_cpu.contiguous()

    metadata = {"format": "pt", "sparsetrain": json.dumps(note)}
    with atomic(path) as temporary:
        # safetensors makes a file that only its owner can read. Give it the mode of any new file.
        temporary.touch()
        default_mode = temporary.stat().st_mode
        try:
            save_file(cpu_tensors, temporary, metadata)
        except SafetensorError as error:
            raise UserError(f"Cannot write {path}: {error}.") from error
        temporary.chmod(default_mode)

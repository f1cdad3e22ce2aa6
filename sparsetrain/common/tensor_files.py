"""Write a safetensors file whole or not at all."""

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
    """`note` goes into the file's metadata as JSON, under the key `sparsetrain`."""
    copies, seen = {}, set()
    for name, tensor in tensors.items():  # the library refuses tensors that share memory
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        copies[name] = tensor.to(
            "cpu", copy=storage in seen, memory_format=torch.contiguous_format
        ).contiguous()
        seen.add(storage)
    with atomic(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(copies, temporary, {"format": "pt", "sparsetrain": json.dumps(note)})
        except SafetensorError as error:
            raise UserError(f"Cannot write {path}: {error}.") from error
        temporary.chmod(mode)  # the library writes for the owner alone

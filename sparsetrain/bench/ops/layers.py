"""Feed-forward layers to measure: synthetic, fitted to recorded masks, or taken from a run."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsetrain.common.errors import UserError

_NEURON_SPREAD = 0.4  # of the neurons' thresholds, in standard deviations of a pre-activation
_TOKEN_SPREAD = 0.2
_TOPIC_SHARE, _TOPIC_TOKENS = 0.15, 256
_FIT_STEPS, _FIT_MARGIN = 300, 0.25
_MAX_MASK_BYTES = 2**32


class Layer(NamedTuple):
    name: str
    x: Tensor
    gate: Tensor | None
    up: Tensor
    down: Tensor


def _completed(name: str, x: Tensor, first: Tensor, gated: bool) -> Layer:
    """`first` is the matrix before the ReLU. The others are random."""
    up, down = (torch.randn_like(first) / first.shape[1] ** 0.5 for _ in range(2))
    return Layer(name, x, first if gated else None, up if gated else first, down.T.contiguous())


def synthetic_layer(
    tokens: int, hidden: int, neurons: int, nonzeros: float, gated: bool, device: torch.device
) -> Layer:
    """Firing as in trained models: heavy-tailed over neurons and tokens, and alike among neighbouring tokens."""
    if not 0 < nonzeros < neurons:
        raise UserError(
            f"--nonzeros must lie between 0 and the {neurons} neurons, not {nonzeros:g}."
        )
    topics = torch.randn(tokens // _TOPIC_TOKENS + 1, hidden, device=device).repeat_interleave(
        _TOPIC_TOKENS, 0
    )
    x = _TOPIC_SHARE**0.5 * topics[:tokens] + (1 - _TOPIC_SHARE) ** 0.5 * torch.randn(
        tokens, hidden, device=device
    )
    first = torch.randn(neurons, hidden, device=device) / hidden**0.5
    # Two features act as biases, one by neuron and one by token.
    x[:, 0], first[:, 0] = 1.0, _NEURON_SPREAD * torch.randn(neurons, device=device)
    x[:, 1], first[:, 1] = _TOKEN_SPREAD * torch.randn(tokens, device=device), 1.0
    sample = (x[:: max(tokens // 1024, 1)] @ first.T).flatten().sort().values
    first[:, 0] -= sample[int((len(sample) - 1) * (1 - nonzeros / neurons))]
    return _completed(f"synthetic {nonzeros:.3g}", x, first, gated)


def _fitted(fires: Tensor, hidden: int) -> tuple[Tensor, Tensor]:
    """Find x and a matrix whose product is positive where `fires` is, by descending a squared hinge."""
    first = torch.randn(fires.shape[1], hidden, device=fires.device) / hidden**0.5
    x = fires.float() @ first
    x[:, 0], first[:, 0] = 1.0, -0.6
    factors = [x.requires_grad_(), first.requires_grad_()]
    optimizer = torch.optim.Adam(factors, lr=2e-3, betas=(0.8, 0.95))
    for _ in range(_FIT_STEPS):
        with torch.autocast(fires.device.type, torch.bfloat16, enabled=fires.is_cuda):
            product = x @ first.T
        value = product.detach()
        product.backward(
            torch.where(
                fires, (value - _FIT_MARGIN).clamp(max=0), (value + _FIT_MARGIN).clamp(min=0)
            )
        )
        optimizer.step()
        optimizer.zero_grad()
    return x.detach(), first.detach()


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= _MAX_MASK_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise UserError(f"Cannot read {path} as an .npz file: {error}") from error
    raise UserError(f"{path} unpacks to more than the limit of {_MAX_MASK_BYTES:,} bytes.")


def read_masks(
    path: Path, tokens: int | None, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    masks = _read_arrays(path)
    if not masks or any(
        getattr(m, "dtype", None) != np.uint8 or m.ndim != 2 or not m.size for m in masks.values()
    ):
        raise UserError(
            f"{path} must hold one array a layer, each np.packbits(fired[tokens, neurons], axis=1)."
        )
    for name, packed in masks.items():
        yield name, torch.from_numpy(np.unpackbits(packed[:tokens], axis=1)).to(device).bool()


def _overlaid(fires: Tensor, nonzeros: float) -> tuple[int, Tensor]:
    """OR row-shuffled copies onto `fires` for as long as that brings it nearer to `nonzeros` a token."""
    copies, result, wanted = 1, fires, nonzeros * len(fires)
    while abs((more := result | fires[torch.randperm(len(fires))]).sum() - wanted) < abs(
        result.sum() - wanted
    ):
        copies, result = copies + 1, more
    return copies, result


def mask_layers(
    path: Path,
    nonzeros: list[float],
    tokens: int | None,
    hidden: int,
    gated: bool,
    device: torch.device,
) -> Iterator[Layer]:
    for name, fires in read_masks(path, tokens, device):
        for copies, overlaid in [_overlaid(fires, count) for count in nonzeros] or [(1, fires)]:
            yield _completed(
                f"{name} × {copies}" if nonzeros else name, *_fitted(overlaid, hidden), gated
            )


def run_layers(run: Path, tokens: int, device: torch.device) -> Iterator[Layer]:
    """Each block's weights, with what it receives on the run's training text."""
    from sparsetrain.bench.models.runs import load_subject

    subject = load_subject(str(run), [])
    module, inputs = subject.module("sparse", compile=False), []
    blocks = [layer.mlp for layer in module.model.model.layers]
    if any(block.up_proj.bias is not None for block in blocks):
        raise UserError(
            f"The blocks of {run} have biases, which this benchmark leaves out. Use `bench train`."
        )
    for block in blocks:
        block.path = "dense"
        block.register_forward_pre_hook(
            lambda _, arguments: inputs.append(arguments[0].flatten(0, -2)[:tokens])
        )
    batch = subject.corpus.train.batch(range(-(-tokens // subject.config.data.seq_len)))
    with (
        torch.no_grad(),
        torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"),
    ):
        module.to(device)({name: tensor.to(device) for name, tensor in batch.items()})
    for index, (block, x) in enumerate(zip(blocks, inputs, strict=True)):
        gate = None if block.gate_proj is None else block.gate_proj.weight
        yield Layer(f"layer {index}", x, gate, block.up_proj.weight, block.down_proj.weight)

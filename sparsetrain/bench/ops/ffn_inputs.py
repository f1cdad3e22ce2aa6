"""FFN inputs and weights to measure on: synthetic, fitted to recorded masks, or from a run."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError

# The spread of synthetic biases by neuron and by token, in standard deviations of a pre-activation.
_NEURON_BIAS_STD = 0.4
_TOKEN_BIAS_STD = 0.2
# Each run of this many synthetic tokens shares a topic vector, with this fraction of the variance.
_TOPIC_TOKENS = 256
_TOPIC_VARIANCE = 0.15

_FIT_STEPS = 300
_FIT_MARGIN = 0.25
_MAX_MASK_BYTES = 2**32


class FfnInputs(NamedTuple):
    """The operands of one FFN, and a name for its row in the table."""

    name: str
    x: Tensor  # [tokens, hidden]
    gate: Tensor | None  # [neurons, hidden]
    up: Tensor  # [neurons, hidden]
    down: Tensor  # [hidden, neurons]

    def firing_mask(self) -> Tensor:
        """Return which neurons fire on each token, as [tokens, neurons] booleans."""
        relu_weight = self.up if self.gate is None else self.gate
        return self.x @ relu_weight.T > 0


def _add_random_weights(name: str, x: Tensor, relu_weight: Tensor, gated: bool) -> FfnInputs:
    """Complete an FFN from its input and the weight before its ReLU, with random other weights."""
    hidden = relu_weight.shape[1]
    up = torch.randn_like(relu_weight) / hidden**0.5
    down = (torch.randn_like(relu_weight) / hidden**0.5).T.contiguous()
    if gated:
        return FfnInputs(name, x, gate=relu_weight, up=up, down=down)
    return FfnInputs(name, x, gate=None, up=relu_weight, down=down)


def synthetic_inputs(
    tokens: int, hidden: int, neurons: int, nonzeros: float, gated: bool, device: torch.device
) -> FfnInputs:
    """Return a random FFN in which about `nonzeros` neurons fire on the average token.

    As in trained models, the firing is heavy-tailed over both neurons and tokens, and neighbouring
    tokens fire alike.
    """
    if not 0 < nonzeros < neurons:
        raise UserError(
            f"--nonzeros must lie between 0 and the {neurons} neurons, not {nonzeros:g}."
        )
    topics = torch.randn(tokens // _TOPIC_TOKENS + 1, hidden, device=device)
    topics = topics.repeat_interleave(_TOPIC_TOKENS, 0)[:tokens]
    noise = torch.randn(tokens, hidden, device=device)
    x = _TOPIC_VARIANCE**0.5 * topics + (1 - _TOPIC_VARIANCE) ** 0.5 * noise
    relu_weight = torch.randn(neurons, hidden, device=device) / hidden**0.5

    # Feature 0 acts as a bias for each neuron, and feature 1 as a bias for each token.
    x[:, 0] = 1.0
    relu_weight[:, 0] = _NEURON_BIAS_STD * torch.randn(neurons, device=device)
    x[:, 1] = _TOKEN_BIAS_STD * torch.randn(tokens, device=device)
    relu_weight[:, 1] = 1.0

    # Lower every neuron's bias by the quantile of the pre-activations that leaves enough positive.
    sampled_tokens = x[:: max(tokens // 1024, 1)]
    pre_activations = (sampled_tokens @ relu_weight.T).flatten().sort().values
    quantile_index = int((len(pre_activations) - 1) * (1 - nonzeros / neurons))
    relu_weight[:, 0] -= pre_activations[quantile_index]
    return _add_random_weights(f"synthetic {nonzeros:.3g}", x, relu_weight, gated)


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file, refusing one that would unpack to too many bytes."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked_bytes = sum(member.file_size for member in archive.infolist())
        if unpacked_bytes <= _MAX_MASK_BYTES:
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


def _is_packed_mask(array: np.ndarray) -> bool:
    # A member of the archive that is not an .npy file is loaded as bytes, which have no dtype.
    return getattr(array, "dtype", None) == np.uint8 and array.ndim == 2 and array.size > 0


def read_masks(
    path: Path, tokens: int | None, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yield each layer's name and its [tokens, neurons] firing mask from an .npz file.

    Only the first `tokens` rows are read, or all of them if that is None.
    """
    masks = _read_npz(path)
    if not masks or not all(map(_is_packed_mask, masks.values())):
        raise UserError(
            f"{path} must hold one array for each layer: "
            "np.packbits(fired[tokens, neurons], axis=1)."
        )
    for name, packed in masks.items():
        yield name, torch.from_numpy(np.unpackbits(packed[:tokens], axis=1)).to(device).bool()


def _densify_mask(mask: Tensor, nonzeros: float) -> tuple[int, Tensor]:
    """OR row-shuffled copies onto `mask` while that brings it nearer to `nonzeros` for each token.

    Returns the number of copies in the result, counting the original, and the result.
    """
    target = nonzeros * len(mask)
    copies = 1
    result = mask
    while True:
        denser = result | mask[torch.randperm(len(mask))]
        if abs(denser.sum() - target) < abs(result.sum() - target):
            copies += 1
            result = denser
        else:
            return copies, result


def _fit_to_mask(mask: Tensor, hidden: int) -> tuple[Tensor, Tensor]:
    """Fit x and a weight such that `x @ weight.T` is positive where `mask` is true.

    Both are optimized together, by Adam on a squared hinge loss.
    """
    weight = torch.randn(mask.shape[1], hidden, device=mask.device) / hidden**0.5
    x = mask.float() @ weight
    # Feature 0 starts as a negative bias, since most neurons are silent.
    x[:, 0] = 1.0
    weight[:, 0] = -0.6
    factors = [x.requires_grad_(), weight.requires_grad_()]
    optimizer = torch.optim.Adam(factors, lr=2e-3, betas=(0.8, 0.95))
    for _ in range(_FIT_STEPS):
        with torch.autocast(mask.device.type, torch.bfloat16, enabled=mask.is_cuda):
            pre_activations = x @ weight.T
        values = pre_activations.detach()
        hinge_gradient = torch.where(
            mask, (values - _FIT_MARGIN).clamp(max=0), (values + _FIT_MARGIN).clamp(min=0)
        )
        pre_activations.backward(hinge_gradient)
        optimizer.step()
        optimizer.zero_grad()
    return x.detach(), weight.detach()


def inputs_from_masks(
    path: Path,
    nonzeros: list[float],
    tokens: int | None,
    hidden: int,
    gated: bool,
    device: torch.device,
) -> Iterator[FfnInputs]:
    """Yield FFNs that fire as the masks in an .npz file do.

    If `nonzeros` has values, each mask is densified to each of them, and gives an FFN for each.
    """
    for name, recorded in read_masks(path, tokens, device):
        densified = [_densify_mask(recorded, target) for target in nonzeros]
        for copies, mask in densified or [(1, recorded)]:
            label = f"{name} × {copies}" if nonzeros else name
            x, relu_weight = _fit_to_mask(mask, hidden)
            yield _add_random_weights(label, x, relu_weight, gated)


def inputs_from_run(run: Path, tokens: int, device: torch.device) -> Iterator[FfnInputs]:
    """Yield each FFN of a run, with the input that it receives on the run's training text."""
    # This imports Lightning, which takes seconds and which the other sources do not need.
    from sparsetrain.bench.models.common import load_bench_model

    model = load_bench_model(str(run), [])
    module = model.build_module("sparse", compile=False)
    ffns = [layer.mlp for layer in module.model.model.layers]
    if any(ffn.up_proj.bias is not None for ffn in ffns):
        raise UserError(
            f"The FFNs of {run} have biases, which this benchmark leaves out. Use `bench train`."
        )

    # Record the inputs in one dense forward pass.
    inputs = []
    for ffn in ffns:
        ffn.path = "dense"
        ffn.register_forward_pre_hook(
            lambda _, arguments: inputs.append(arguments[0].flatten(0, -2)[:tokens])
        )
    batch = model.corpus.train.batch(range(ceil_div(tokens, model.config.data.seq_len)))
    with (
        torch.no_grad(),
        torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"),
    ):
        module.to(device)({name: tensor.to(device) for name, tensor in batch.items()})

    for index, (ffn, x) in enumerate(zip(ffns, inputs, strict=True)):
        gate = None if ffn.gate_proj is None else ffn.gate_proj.weight
        yield FfnInputs(f"layer {index}", x, gate, ffn.up_proj.weight, ffn.down_proj.weight)

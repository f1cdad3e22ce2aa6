"""FFN inputs and weights to measure on: fitted to recorded masks, or from a run."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sparsetrain.atlas.synthetic_ffn import FfnInputs, add_random_weights
from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError
from sparsetrain.nn.sparse_ffn import find_sparse_ffns

_FIT_STEPS = 300
_FIT_MARGIN = 0.25
_MAX_MASK_BYTES = 2**32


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
            yield add_random_weights(label, x, relu_weight, gated)


def inputs_from_run(run: Path, tokens: int, device: torch.device) -> list[FfnInputs]:
    """Return a run's FFNs with their inputs on its training text."""
    # This imports Lightning, which takes seconds and which the other sources do not need.
    from sparsetrain.bench.models.common import load_bench_model

    model = load_bench_model(str(run), ["train.fp8=false"])
    module = model.build_module("sparse", compile=False)
    ffns = find_sparse_ffns(module)
    if any(ffn._relu_proj.bias is not None for ffn in ffns):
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

    layers = []
    for index, (ffn, x) in enumerate(zip(ffns, inputs, strict=True)):
        weights = [None if w is None else w.contiguous() for w in ffn._weights_and_biases()[:3]]
        gate, up, down = weights
        assert up is not None and down is not None
        layers.append(FfnInputs(f"layer {index}", x, gate, up, down, ffn.activation))
    return layers


@torch.no_grad()
def scale_up(inputs: FfnInputs, factor: int) -> FfnInputs:
    """Return an FFN with `factor` times the features and neurons, which fire at the same rates.

    It is that many copies of the FFN side by side, each reading the text from another place. A
    random rotation of the features then removes the blocks of zeros, on which a GPU would run
    faster.
    """
    x = inputs.x.float()
    x = torch.cat([x.roll(copy * len(x) // factor, 0) for copy in range(factor)], 1)
    weight = (inputs.up if inputs.gate is None else inputs.gate).float()
    weight = torch.block_diag(*[weight] * factor)
    rotation, _ = torch.linalg.qr(torch.randn(x.shape[1], x.shape[1], device=x.device))
    gated = inputs.gate is not None
    scaled = add_random_weights(inputs.name, x @ rotation, weight @ rotation, gated)
    return scaled._replace(activation=inputs.activation)

"""One block's Hessians and its quantization, beside the textbook procedure."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from sparsetrain.bench.harness import Report
from sparsetrain.bench.models import textbook_gptq as textbook
from sparsetrain.common.console import progress
from sparsetrain.common.devices import choose_dtype, explaining_out_of_memory
from sparsetrain.common.errors import UserError, suggest
from sparsetrain.common.ranks import SINGLE_PROCESS
from sparsetrain.common.timing import now
from sparsetrain.compress.activations import Activations
from sparsetrain.compress.calibration import TOKENS_PER_BATCH, Calibration
from sparsetrain.compress.evidence import calibrated
from sparsetrain.compress.grid import Grid, Scheme, spanning_grid
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.layer_checks import output_errors
from sparsetrain.compress.layer_gptq import Method, Quantized
from sparsetrain.compress.layers import Layer, Watcher, find_layers
from sparsetrain.compress.quantize_run import quantize_block
from sparsetrain.compress.samples import batched
from sparsetrain.models.streamed import StreamedModel

SHAPES = {"small": (256, 768, 4, 2), "8b": (4096, 14336, 32, 8), "70b": (8192, 28672, 64, 8)}
"""Hidden size, neurons, heads, and key-value heads: 8b and 70b are Llama 3's."""

_METHOD = Method(Scheme(bits=4, group_size=128))
_VOCABULARY, _ROUNDS = 32000, 3
_HESSIAN_TOLERANCE, _ERROR_TOLERANCE = 1e-3, 1.02
_WORK = {
    "hessians": "Hessians alone",
    "with_forward": "Hessians with the forward pass",
    "solve": "GPTQ from the Hessians",
    "block": "whole block",
}
_COLUMNS = {
    "shape": ("block", "{}"),
    "work": ("work", "{}"),
    "textbook_s": ("textbook s", "{:.3f}"),
    "ours_s": ("ours s", "{:.3f}"),
    "speedup": ("speed-up", "{:.1f}×"),
    "hessian_difference": ("Hessians differ by", "{:.1e}"),
    "error_ratio": ("worst output error, ours / textbook", "{:.3f}"),
}


class _Clock:
    def __init__(self, device: torch.device) -> None:
        self._device, self.seconds = device, Counter[str]()

    @contextlib.contextmanager
    def __call__(self, *names: str) -> Iterator[None]:
        start = now(self._device)
        yield
        self.seconds.update(dict.fromkeys(names, now(self._device) - start))


def _ignore(share: float) -> None:
    pass


def _one_block(shape: str, seq_len: int, device: torch.device) -> StreamedModel:
    keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    sizes: dict[str, Any] = dict(zip(keys, SHAPES[shape], strict=True))
    config = AutoConfig.for_model(
        "llama",
        num_hidden_layers=1,
        vocab_size=_VOCABULARY,
        max_position_embeddings=seq_len,
        **sizes,
    )
    with device:
        whole = AutoModelForCausalLM.from_config(
            config, dtype=(dtype := choose_dtype("auto", device))
        )
    model = StreamedModel(whole, device, dtype)
    model.load(None)
    return model


def _place(model: StreamedModel, weights: dict[Layer, Tensor]) -> None:
    model.place({layer.parameter: weight for layer, weight in weights.items()})


def _textbook(
    model: StreamedModel, batches: list[Tensor], grids: dict[Layer, Grid], clock: _Clock
) -> tuple[dict[Layer, Tensor], ...]:
    """Returns each layer's Hessian and quantized weights. It is given our scales, free of charge."""
    model.place(tensors := model.read(0))
    layers, samples, weights = find_layers(model, 0), Activations(model, batches), {}

    def meet(layer: Layer, x: Tensor) -> None:
        with clock("hessians"):
            textbook.accumulate(hessians[layer], x)

    with clock("with_forward", "block"):
        hessians = {
            x: torch.zeros(x.inputs, x.inputs, dtype=torch.float32, device=model.device)
            for x in layers
        }
        samples.run(Watcher(model, layers, meet), advance=False)
    with clock("solve", "block"):
        for layer in layers:
            weight, scheme = tensors[layer.parameter], _METHOD.scheme
            weights[layer] = textbook.gptq(
                weight, hessians[layer], grids[layer], scheme, _METHOD.damping, True
            )
    with clock("block"):
        _place(model, weights)
        samples.run()
    return hessians, weights


def _our_hessians(
    model: StreamedModel, samples: list[Tensor], batches: list[Tensor], clock: _Clock
) -> dict[Layer, Tensor]:
    model.load(0)
    calibration, inputs = Calibration(model, samples, None, SINGLE_PROCESS), dict[Layer, Tensor]()
    with clock("with_forward"):
        groups = calibration.groups()
        hessians = calibration.hessians(groups, True, _ignore)
    Activations(model, batches[:1]).run(
        Watcher(model, [group.layers[0] for group in groups], inputs.__setitem__)
    )
    with clock("hessians"):  # the first batch's inputs stand in for every batch's
        again = {layer: Hessian.zeros(layer.inputs, model.device) for layer in inputs}
        for batch in batches:
            for layer, x in inputs.items():
                again[layer].add(x[: len(batch)])
    return {layer: hessians[group.name].matrix for group in groups for layer in group.layers}


def _our_block(
    model: StreamedModel, samples: list[Tensor], clock: _Clock
) -> dict[Layer, Quantized]:
    model.place(tensors := model.read(0))
    with clock("block"):
        calibration = Calibration(model, samples, None, SINGLE_PROCESS)
        shared = calibrated(calibration, find_layers(model, 0), _ignore)
        with clock("solve"):
            results = quantize_block(tensors, shared, _METHOD)
        _place(model, {layer: grid.decode(codes) for layer, (codes, grid, _) in results.items()})
        calibration.advance(_ignore)
    return results


def _difference(ours: Tensor, theirs: Tensor) -> float:
    """The worst, relative to √(HᵢᵢHⱼⱼ)."""
    scale = theirs.diagonal().rsqrt()
    return (ours - theirs).abs_().mul_(scale).mul_(scale[:, None]).max().item()


def _measure(shape: str, count: int, seq_len: int, device: torch.device) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    model, samples = (
        _one_block(shape, seq_len, device),
        list(torch.randint(_VOCABULARY, (count, seq_len))),
    )
    batches, clocks = (
        batched(samples, TOKENS_PER_BATCH[device.type]),
        [_Clock(device) for _ in range(_ROUNDS + 2)],
    )
    for clock in clocks[:-1]:  # the first one compiles the kernels
        hessians, results = (
            _our_hessians(model, samples, batches, clock),
            _our_block(model, samples, clock),
        )
    small = torch.eye(1024, device=device)  # to load the solvers that only the textbook calls
    textbook.gptq(
        small, small, spanning_grid(small, _METHOD.scheme), _METHOD.scheme, _METHOD.damping, True
    )
    their_hessians, their_weights = _textbook(
        model, batches, {x: results[x].grid for x in results}, clocks[-1]
    )
    differences, ratios, original = [], [], model.read(0)
    for layer, hessian in their_hessians.items():
        differences.append(_difference(hessians[layer], hessian))
        matrices = (
            original[layer.parameter].float(),
            results[layer].grid.decode(results[layer].codes),
            their_weights[layer],
        )
        weight, *others = (matrix[:: -(-layer.outputs // 1024)] for matrix in matrices)
        ours, theirs = output_errors(weight, hessian, others)
        ratios.append(ours / theirs)
    rows = []
    for key, work in _WORK.items():
        ours, theirs = (
            statistics.median(clock.seconds[key] for clock in clocks[1:-1]),
            clocks[-1].seconds[key],
        )
        rows.append(
            {
                "shape": shape,
                "work": work,
                "textbook_s": theirs,
                "ours_s": ours,
                "speedup": theirs / ours,
            }
        )
    rows[1]["hessian_difference"], rows[-1]["error_ratio"] = (
        torch.tensor(x).max().item() for x in (differences, ratios)
    )
    return rows


@torch.no_grad()
def bench_gptq(
    shapes: Sequence[str], samples: int | None, seq_len: int | None, device: torch.device
) -> Report:
    """The blocks have random weights, and calibrate on random tokens."""
    gpu = device.type == "cuda"
    shapes = [shape.lower() for shape in shapes] or (["8b", "70b"] if gpu else ["small"])
    samples, seq_len, rows = samples or (128 if gpu else 16), seq_len or (2048 if gpu else 128), []
    for shape in shapes:
        if shape not in SHAPES:
            raise UserError(f"There is no --shape {shape}. {suggest(shape, SHAPES)}")
    with progress("Measuring", len(shapes)) as bar:
        for done, shape in enumerate(shapes):
            bar.update(done, shape)
            with explaining_out_of_memory(f"The {shape} block does not fit."):
                rows += _measure(shape, samples, seq_len, device)
    wrong = {
        row["shape"]
        for row in rows
        if not (
            row.get("hessian_difference", 0) < _HESSIAN_TOLERANCE
            and row.get("error_ratio", 0) < _ERROR_TOLERANCE
        )
    }
    summary = {
        f"{key}_speedup": min(row["speedup"] for row in rows if row["work"] == work)
        for key, work in _WORK.items()
    }
    setup = {"samples": samples, "seq_len": seq_len}
    return Report(
        device,
        setup,
        _COLUMNS,
        rows,
        summary,
        f"too large an error at {sorted(wrong)}" if wrong else None,
    )

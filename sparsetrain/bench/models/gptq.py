"""`bench gptq`: time one transformer block's Hessians and quantization against textbook GPTQ.

The block has random weights and calibrates on random tokens. Our time is the median of a few warm
rounds, and the textbook procedure runs once. Their Hessians and output errors must agree.
"""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.bench.models import textbook_gptq as textbook
from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.console import progress
from sparsetrain.common.devices import choose_dtype, explain_out_of_memory
from sparsetrain.common.errors import UserError, suggest
from sparsetrain.common.ranks import SINGLE_PROCESS
from sparsetrain.common.timing import now
from sparsetrain.compress.calibration.activations import (
    StreamedActivations,
    ignore_progress,
    make_batches,
)
from sparsetrain.compress.calibration.calibrator import (
    TOKENS_PER_BATCH,
    Calibrator,
    LayerInputObserver,
)
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.layers import LinearLayer, find_layers
from sparsetrain.compress.quantization.grid import (
    QuantizationGrid,
    QuantizationScheme,
    min_max_grid,
)
from sparsetrain.compress.quantization.method import GptqOptions, QuantizedWeight, quantize_block
from sparsetrain.compress.reconstruction import relative_output_errors
from sparsetrain.models.streamed import StreamedModel


class _LlamaBlockShape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int


# 8b and 70b are the shapes of Llama 3.
_SHAPES = {
    "small": _LlamaBlockShape(hidden_size=256, intermediate_size=768, heads=4, kv_heads=2),
    "8b": _LlamaBlockShape(hidden_size=4096, intermediate_size=14336, heads=32, kv_heads=8),
    "70b": _LlamaBlockShape(hidden_size=8192, intermediate_size=28672, heads=64, kv_heads=8),
}
_OPTIONS = GptqOptions(QuantizationScheme(bits=4, group_size=128), act_order=True)
_VOCABULARY_SIZE = 32000
_ROUNDS = 3

_MAX_HESSIAN_DIFFERENCE = 1e-3
_MAX_ERROR_RATIO = 1.02
_COMPARED_ROWS = 1024  # The output errors are compared over up to this many rows of each layer.

# The timed phases, which overlap, and the name of each one's row in the report.
_PHASES = {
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

LayerTensors = dict[LinearLayer, Tensor]


class _GptqPhaseTimer:
    """Adds up the seconds that one round spends in each of `_PHASES`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def measure(self, *phases: str) -> Iterator[None]:
        """Count the time inside the context toward each of `phases`."""
        start = now(self._device)
        yield
        elapsed = now(self._device) - start
        for phase in phases:
            self.seconds[phase] += elapsed


def calibration_size(
    samples: int | None, seq_len: int | None, device: torch.device
) -> tuple[int, int]:
    """Return the number of samples and their length, with the device's default for each None."""
    on_gpu = device.type == "cuda"
    return samples or (128 if on_gpu else 16), seq_len or (2048 if on_gpu else 128)


def llama_config(shape_name: str, layers: int, seq_len: int) -> PreTrainedConfig:
    """Return the config of a Llama with so many blocks of the `--shape`."""
    shape = _SHAPES.get(shape_name.lower())
    if shape is None:
        raise UserError(f"There is no --shape {shape_name}. {suggest(shape_name, _SHAPES)}")
    return AutoConfig.for_model(
        "llama",
        num_hidden_layers=layers,
        vocab_size=_VOCABULARY_SIZE,
        max_position_embeddings=seq_len,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
    )


def _build_model(config: PreTrainedConfig, device: torch.device) -> StreamedModel:
    """Return a model with random weights, and with its embeddings loaded."""
    dtype = choose_dtype("auto", device)
    with device:
        source = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model = StreamedModel(source, device, dtype)
    model.load(None)
    return model


def _place_weights(model: StreamedModel, weights: LayerTensors) -> None:
    model.set_tensors({layer.parameter: weight for layer, weight in weights.items()})


def _run_our_hessians(
    model: StreamedModel, samples: list[Tensor], batches: list[Tensor], timer: _GptqPhaseTimer
) -> LayerTensors:
    """Time our Hessians with and without the forward pass, and return each layer's."""
    model.load(0)
    calibrator = Calibrator(model, samples, None, SINGLE_PROCESS)
    with timer.measure("with_forward"):
        groups = calibrator.find_input_groups()
        hessians = calibrator.sum_hessians(groups, ignore_progress, advance=True)

    # To time the sums alone, the first batch's inputs stand in for those of every batch.
    inputs: LayerTensors = {}
    first_layers = [group.layers[0] for group in groups]
    observer = LayerInputObserver(model, first_layers, inputs.__setitem__)
    StreamedActivations(model, batches[:1]).run_next_block(observer)
    with timer.measure("hessians"):
        sums = {layer: Hessian.zeros(layer.in_features, model.device) for layer in inputs}
        for batch in batches:
            for layer, x in inputs.items():
                sums[layer].add(x[: len(batch)])
    return {layer: hessians[group.name].matrix for group in groups for layer in group.layers}


def _run_our_block(
    model: StreamedModel, samples: list[Tensor], timer: _GptqPhaseTimer
) -> dict[LinearLayer, QuantizedWeight]:
    """Time our calibration, our GPTQ, and the forward pass that would feed the next block."""
    tensors = model.read(0)
    model.set_tensors(tensors)
    with timer.measure("block"):
        calibrator = Calibrator(model, samples, None, SINGLE_PROCESS)
        hessians = calibrator.hessian_groups(find_layers(model, 0), ignore_progress)
        with timer.measure("solve"):
            quantized = quantize_block(tensors, hessians, _OPTIONS)
        _place_weights(model, {layer: result.dequantize() for layer, result in quantized.items()})
        calibrator.advance(ignore_progress)
    return quantized


def _textbook_gptq(weight: Tensor, hessian: Tensor, grid: QuantizationGrid) -> Tensor:
    return textbook.gptq(
        weight, hessian, grid, _OPTIONS.scheme, _OPTIONS.damping, _OPTIONS.act_order
    )


def _run_textbook(
    model: StreamedModel,
    batches: list[Tensor],
    grids: Mapping[LinearLayer, QuantizationGrid],
    timer: _GptqPhaseTimer,
) -> tuple[LayerTensors, LayerTensors]:
    """Time the textbook procedure, and return each layer's Hessian and quantized weights.

    It is given our `grids`, so it spends no time on choosing scales.
    """
    # An untimed call loads the linear algebra routines that only the textbook procedure uses.
    identity = torch.eye(1024, device=model.device)
    _textbook_gptq(identity, identity, min_max_grid(identity, _OPTIONS.scheme))

    tensors = model.read(0)
    model.set_tensors(tensors)
    layers = find_layers(model, 0)
    activations = StreamedActivations(model, batches)
    hessians: LayerTensors = {}
    weights: LayerTensors = {}

    def accumulate(layer: LinearLayer, x: Tensor) -> None:
        with timer.measure("hessians"):
            textbook.accumulate_hessian(hessians[layer], x)

    with timer.measure("with_forward", "block"):
        for layer in layers:
            hessians[layer] = Hessian.zeros(layer.in_features, model.device).matrix
        activations.run_next_block(LayerInputObserver(model, layers, accumulate), advance=False)
    with timer.measure("solve", "block"):
        for layer in layers:
            weights[layer] = _textbook_gptq(tensors[layer.parameter], hessians[layer], grids[layer])
    with timer.measure("block"):
        _place_weights(model, weights)
        activations.run_next_block()
    return hessians, weights


def _hessian_difference(ours: Tensor, reference: Tensor) -> float:
    """Return the largest difference between two Hessians' entries, relative to √(HᵢᵢHⱼⱼ)."""
    scale = reference.diagonal().rsqrt()
    return (ours - reference).abs_().mul_(scale).mul_(scale[:, None]).max().item()


def _error_ratio(original: Tensor, ours: Tensor, reference: Tensor, hessian: Tensor) -> float:
    """Return the output error of our quantized weights over that of the `reference` weights."""
    rows = slice(None, None, ceil_div(len(original), _COMPARED_ROWS))
    our_error, reference_error = relative_output_errors(
        original.float()[rows], hessian, [ours[rows], reference[rows]]
    )
    return our_error / reference_error


def _measure_shape(
    shape: str, sample_count: int, seq_len: int, device: torch.device
) -> list[dict[str, Any]]:
    """Return the report's rows for one block shape, one for each of `_PHASES`."""
    torch.manual_seed(0)
    model = _build_model(llama_config(shape, 1, seq_len), device)
    samples = list(torch.randint(_VOCABULARY_SIZE, (sample_count, seq_len)))
    batches = make_batches(samples, TOKENS_PER_BATCH[device.type])

    warm_up_timer = _GptqPhaseTimer(device)  # The first round compiles the kernels.
    our_timers = [_GptqPhaseTimer(device) for _ in range(_ROUNDS)]
    for timer in (warm_up_timer, *our_timers):
        our_hessians = _run_our_hessians(model, samples, batches, timer)
        quantized = _run_our_block(model, samples, timer)

    textbook_timer = _GptqPhaseTimer(device)
    grids = {layer: result.grid for layer, result in quantized.items()}
    textbook_hessians, textbook_weights = _run_textbook(model, batches, grids, textbook_timer)

    rows: dict[str, dict[str, Any]] = {}
    for phase, label in _PHASES.items():
        our_seconds = statistics.median(timer.seconds[phase] for timer in our_timers)
        textbook_seconds = textbook_timer.seconds[phase]
        rows[phase] = {
            "shape": shape,
            "work": label,
            "textbook_s": textbook_seconds,
            "ours_s": our_seconds,
            "speedup": textbook_seconds / our_seconds,
        }

    tensors = model.read(0)
    differences = []
    ratios = []
    for layer, hessian in textbook_hessians.items():
        differences.append(_hessian_difference(our_hessians[layer], hessian))
        ours = quantized[layer].dequantize()
        original = tensors[layer.parameter]
        ratios.append(_error_ratio(original, ours, textbook_weights[layer], hessian))
    # torch's max passes a NaN on, whereas Python's could hide it.
    rows["with_forward"]["hessian_difference"] = torch.tensor(differences).max().item()
    rows["block"]["error_ratio"] = torch.tensor(ratios).max().item()
    return list(rows.values())


def _is_within_tolerance(row: Mapping[str, Any]) -> bool:
    return (
        row.get("hessian_difference", 0) < _MAX_HESSIAN_DIFFERENCE
        and row.get("error_ratio", 0) < _MAX_ERROR_RATIO
    )


@torch.no_grad()
def bench_gptq(
    shapes: Sequence[str], samples: int | None, seq_len: int | None, device: torch.device
) -> BenchmarkReport:
    """Run the benchmark, and return its report.

    Args:
        shapes: Any of "8b", "70b" and "small". The default is the first two on a GPU, and the last
            on a CPU.
        samples: How many sequences to calibrate on. The default is 128 on a GPU, and 16 on a CPU.
        seq_len: The tokens in each sequence. The default is 2048 on a GPU, and 128 on a CPU.
        device: The device to run on.
    """
    default_shapes = ["8b", "70b"] if device.type == "cuda" else ["small"]
    shapes = [shape.lower() for shape in shapes] or default_shapes
    samples, seq_len = calibration_size(samples, seq_len, device)
    for shape in shapes:
        llama_config(shape, 1, seq_len)  # An unknown shape is refused before any is measured.

    rows = []
    with progress("Measuring", len(shapes)) as progress_bar:
        for done, shape in enumerate(shapes):
            progress_bar.update(done, shape)
            with explain_out_of_memory(f"The {shape} block does not fit."):
                rows += _measure_shape(shape, samples, seq_len, device)

    summary = {
        f"{phase}_speedup": min(row["speedup"] for row in rows if row["work"] == label)
        for phase, label in _PHASES.items()
    }
    wrong_shapes = sorted({row["shape"] for row in rows if not _is_within_tolerance(row)})
    failure = f"too large an error at {wrong_shapes}" if wrong_shapes else None
    setup = {"samples": samples, "seq_len": seq_len}
    return BenchmarkReport(device, setup, _COLUMNS, rows, summary, failure)

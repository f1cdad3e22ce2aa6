"""`bench forward`: a batched forward pass and its loss, with every FFN sparse or dense ReLU."""

import gc

import torch
from torch import Tensor

from sparsetrain.bench.harness import BenchmarkReport
from sparsetrain.bench.models.common import (
    BenchmarkModel,
    StepMetrics,
    StepWindow,
    compare_sparse_with_dense,
    load_bench_model,
)
from sparsetrain.common.cuda_graphs import capture_graph
from sparsetrain.common.devices import choose_dtype
from sparsetrain.nn.sparse_ffn import find_sparse_ffns
from sparsetrain.training.hardware import choose_hardware, fastest_attention

_WARMUP_STEPS = 3


def _load_batches(
    model: BenchmarkModel, count: int, batch_size: int, device: torch.device
) -> list[dict[str, Tensor]]:
    """Return the first `count` batches of the training text, on `device`."""
    batches = []
    for index in range(count):
        batch = model.corpus.train.batch(range(index * batch_size, (index + 1) * batch_size))
        batches.append({name: tensor.to(device) for name, tensor in batch.items()})
    return batches


@torch.no_grad()
def bench_forward(source: str, overrides: list[str], steps: int) -> BenchmarkReport:
    """Time forward passes with the weights cast once to `train.precision`, as for serving.

    Args:
        source: A run or a config.
        overrides: Config settings, each written `key=value`.
        steps: The timed micro-batches in each round.
    """
    model = load_bench_model(source, ["train.fp8=false", *overrides])
    config = model.config
    hardware = choose_hardware(config.train)
    device = hardware.device
    micro_batch_size = config.train.micro_batches(1)[0]
    tokens_per_step = micro_batch_size * config.data.seq_len
    batches = _load_batches(model, _WARMUP_STEPS + steps, micro_batch_size, device)
    # During graph capture, transformers masks a sliding window even if the text is shorter than it.
    use_graph = device.type == "cuda" and not getattr(model.architecture, "sliding_window", None)

    def measure(ffn: str) -> StepMetrics:
        gc.collect()  # The previous model must not count in this one's memory.
        unrelated_bytes = torch.cuda.memory_allocated()
        module = model.build_module(ffn, config.train.compile).eval().to(device)
        # Cast only the parameters, because the rotary tables must stay in fp32.
        for parameter in module.parameters():
            parameter.data = parameter.data.to(choose_dtype(hardware.precision, device))
        sparse_ffns = find_sparse_ffns(module)
        for sparse_ffn in sparse_ffns:
            sparse_ffn.path = "sparse"
            sparse_ffn._lay_out_by_neuron()

        # A CUDA graph allocates its memory while it is captured, so the peak is measured there.
        with fastest_attention():
            module(batches[0])
            capture_window = StepWindow(device, unrelated_bytes)
            forward = capture_graph(module, batches[0]) if use_graph else module
        capture_metrics = capture_window.stop(1, tokens_per_step)

        for batch in batches[:_WARMUP_STEPS]:
            forward(batch)
        window = StepWindow(device, unrelated_bytes)
        losses = [forward(batch) for batch in batches[_WARMUP_STEPS:]]
        metrics = window.stop(steps, tokens_per_step)

        if "peak_memory_gib" in capture_metrics:
            metrics["peak_memory_gib"] = capture_metrics["peak_memory_gib"]
        metrics["loss"] = torch.stack(losses).mean().item()
        if sparse_ffns:
            nonzeros = [mlp.firing.sum() / mlp.tokens for mlp in sparse_ffns]
            metrics["nonzeros"] = torch.stack(nonzeros).mean().item()
        return metrics

    setup = {
        "precision": hardware.precision,
        "compiled": hardware.compile,
        "cuda_graph": use_graph,
        "tokens_per_step": tokens_per_step,
    }
    return compare_sparse_with_dense(measure, device, setup)

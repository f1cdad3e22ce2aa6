"""A batched forward pass and its loss, with every block sparse, beside dense ReLU."""

import gc

import torch

from sparsetrain.bench.harness import Report
from sparsetrain.bench.models.runs import load_subject
from sparsetrain.bench.models.steps import Figures, Stretch, compare
from sparsetrain.common.cuda_graphs import replayed
from sparsetrain.common.devices import choose_dtype
from sparsetrain.ops.ffn.decoding import lay_out_by_neuron
from sparsetrain.training.hardware import choose_hardware, fastest_attention

_WARMUP = 3


@torch.no_grad()
def bench_forward(source: str, overrides: list[str], steps: int) -> Report:
    """The weights are cast once to `train.precision`, as for serving. A step replays one micro-batch."""
    subject = load_subject(source, overrides)
    config, hardware = subject.config, choose_hardware(subject.config.train)
    device, size = hardware.device, config.train.split(1)[0]
    texts = (
        subject.corpus.train.batch(range(at * size, (at + 1) * size))
        for at in range(_WARMUP + steps)
    )
    batches = [{name: tensor.to(device) for name, tensor in batch.items()} for batch in texts]
    # While a graph is captured, transformers masks a sliding window even where the text is shorter.
    graph = device.type == "cuda" and not getattr(subject.architecture, "sliding_window", None)
    setup = {"precision": hardware.precision, "compiled": hardware.compile, "cuda_graph": graph}
    tokens = size * config.data.seq_len

    def measure(ffn: str) -> Figures:
        gc.collect()  # the last model must not count in this one's memory
        left_over, module = (
            torch.cuda.memory_allocated(),
            subject.module(ffn, config.train.compile).eval().to(device),
        )
        for parameter in module.parameters():  # the rotary tables stay in fp32
            parameter.data = parameter.data.to(choose_dtype(hardware.precision, device))
        blocks = [layer.mlp for layer in module.model.model.layers if ffn == "sparse"]
        for block in blocks:
            block.path = "sparse"
            lay_out_by_neuron(block.down_proj.weight)
        with fastest_attention():
            module(batches[0])
            capture = Stretch(device, left_over)  # a graph takes its memory here
            forward = replayed(module, batches[0]) if graph else module
        memory = {
            key: value for key, value in capture.end(1, tokens).items() if key == "peak_memory_gib"
        }
        for batch in batches[:_WARMUP]:
            forward(batch)
        stretch = Stretch(device, left_over)
        losses = [forward(batch) for batch in batches[_WARMUP:]]
        figures = stretch.end(steps, tokens) | memory | {"loss": torch.stack(losses).mean().item()}
        if blocks:
            figures["nonzeros"] = (
                torch.stack([block.firing.sum() / block.tokens for block in blocks]).mean().item()
            )
        return figures

    return compare(measure, device, setup | {"tokens_per_step": tokens})

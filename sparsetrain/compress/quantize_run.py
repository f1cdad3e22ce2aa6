"""GPTQ on each block of a model, and the tensors that a checkpoint holds for it."""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from sparsetrain.compress.evidence import Evidence, Shared
from sparsetrain.compress.grid import Grid, Scheme
from sparsetrain.compress.job import Job
from sparsetrain.compress.layer_gptq import Method, Quantized, quantize_group
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.packed import pack_layer, quantization_config, unpack_layers
from sparsetrain.compress.report import LayerReport, QuantizationReport
from sparsetrain.compress.rewrite import Notes, Rewrite
from sparsetrain.compress.targets import Targets
from sparsetrain.models.streamed import StreamedModel


def quantize_block(
    tensors: Mapping[str, Tensor], shared: Shared, method: Method
) -> dict[Layer, Quantized]:
    results: dict[Layer, Quantized] = {}
    for layers, hessian in shared:
        found = quantize_group(
            {x.name: x.weight(tensors[x.parameter]) for x in layers}, hessian, method
        )
        results |= {layer: found[layer.name] for layer in layers}
    return results


def _for_checkpoint(
    model: StreamedModel,
    tensors: Mapping[str, Tensor],
    results: Mapping[Layer, Quantized],
    packable: Container[Layer],
    scheme: Scheme,
) -> dict[str, Tensor]:
    """A block's `tensors`, with `results` in place of their weights."""
    by_parameter, plain, packed = defaultdict(list), dict(tensors), {}
    for layer in sorted(results, key=lambda layer: layer.expert or 0):
        by_parameter[layer.parameter].append(layer)
    for name, layers in by_parameter.items():
        parts = [(results[layer].codes, *results[layer].grid) for layer in layers]
        if layers[0] in packable:
            packed[name] = (
                parts[0]
                if layers[0].expert is None
                else [*map(torch.stack, zip(*parts, strict=True))]
            )
            del plain[name]
        else:
            plain[name] = torch.empty_like(plain[name])
            for layer, (codes, *grid) in zip(layers, parts, strict=True):
                layer.weight(plain[name]).copy_(Grid(*grid).decode(codes))
    split = [
        model.to_checkpoint({name: parts[at] for name, parts in packed.items()}) for at in range(3)
    ]
    stored = model.to_checkpoint(plain)
    for key, codes in split[0].items():
        stored |= pack_layer(key, codes, Grid(split[1][key], split[2][key]), scheme)
    return stored


class Run(Rewrite):
    label = "Quantizing"

    def __init__(self, job: Job, method: Method, targets: Targets, evidence: Evidence) -> None:
        super().__init__(job, targets.blocks, evidence)
        self._method, self._targets = method, targets

    def change(
        self, layers: Sequence[Layer], tensors: Mapping[str, Tensor], shared: Shared
    ) -> tuple[dict[str, Tensor], Notes]:
        results = quantize_block(tensors, shared, self._method)
        stored = _for_checkpoint(
            self.job.model, tensors, results, self._targets.packed, self._method.scheme
        )
        return stored, [dataclasses.asdict(results[layer].report) for layer in layers]

    def unpacked(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return unpack_layers(stored, self._method.scheme)

    def finish(self) -> QuantizationReport:
        model = self.job.model
        config = quantization_config(self._method.scheme, self._targets.ignored_modules(model))
        notes, size, before, after = self.write(
            {"quantization_config": config} if self._targets.packed else {}
        )
        layers = [LayerReport(**note) for note in notes]
        return QuantizationReport(
            layers, model.stored_bytes(), size, before, after, self.evidence.held_out.tokens
        )

"""GPTQ's way through a model: quantize a block, write it, and take the samples through what was written."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.common.progress import Bar, progress
from sparsetrain.compress.calibration import Calibration, OnBatch
from sparsetrain.compress.grid import Grid, Scheme
from sparsetrain.compress.held_out import HeldOut
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.hessian_files import StoredHessians
from sparsetrain.compress.job import Job
from sparsetrain.compress.layer_gptq import Method, Quantized, quantize_group
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.packed import pack_layer, quantization_config, unpack_layers
from sparsetrain.compress.report import LayerReport, QuantizationReport
from sparsetrain.compress.shards import Shards
from sparsetrain.compress.targets import Targets
from sparsetrain.models.streamed import StreamedModel

log = logging.getLogger(__name__)

Shared = Iterator[tuple[list[Layer], Hessian]]
"""Each Hessian of a block, with the layers that use it. None is kept once it has been used."""


def calibrated(calibration: Calibration, layers: Container[Layer], on_batch: OnBatch) -> Shared:
    groups = [group._replace(layers=[x for x in group.layers if x in layers]) for group in calibration.groups()]
    groups = [group for group in groups if group.layers]
    hessians = calibration.hessians(groups, False, on_batch)
    return ((group.layers, hessians.pop(group.name)) for group in groups)


def _from_disk(stored: StoredHessians, layers: Sequence[Layer], device: torch.device) -> Shared:
    groups = defaultdict(list)
    for layer in layers:
        groups[stored.stored_name(layer.name)].append(layer)
    for name, users in groups.items():
        hessian = stored[name]
        if len(hessian.matrix) != users[0].inputs:
            raise UserError(f"The stored Hessian of {name} has {len(hessian.matrix)} inputs, not {users[0].inputs}.")
        yield users, dataclasses.replace(hessian, matrix=hessian.matrix.to(device))


def quantize_block(tensors: Mapping[str, Tensor], shared: Shared, method: Method) -> dict[Layer, Quantized]:
    results: dict[Layer, Quantized] = {}
    for layers, hessian in shared:
        found = quantize_group({x.name: x.weight(tensors[x.parameter]) for x in layers}, hessian, method)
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
            packed[name] = parts[0] if layers[0].expert is None else [*map(torch.stack, zip(*parts, strict=True))]
            del plain[name]
        else:
            plain[name] = torch.empty_like(plain[name])
            for layer, (codes, *grid) in zip(layers, parts, strict=True):
                layer.weight(plain[name]).copy_(Grid(*grid).decode(codes))
    split = [model.to_checkpoint({name: parts[at] for name, parts in packed.items()}) for at in range(3)]
    stored = model.to_checkpoint(plain)
    for key, codes in split[0].items():
        stored |= pack_layer(key, codes, Grid(split[1][key], split[2][key]), scheme)
    return stored


@dataclasses.dataclass
class Run:
    job: Job
    method: Method
    targets: Targets
    source: Calibration | StoredHessians
    held_out: HeldOut
    shards: Shards

    def _quantized(self, block: int, on_batch: OnBatch) -> tuple[dict[str, Tensor], list[LayerReport]]:
        """The block as its file holds it."""
        model, ranks, layers = self.job.model, self.job.ranks, self.targets.blocks[block]
        model.place(tensors := model.read(block))
        self.held_out.before.run()
        if all(ranks.gather(self.shards.has(block))):
            stored, notes = self.shards.read(block)
        else:
            if isinstance(self.source, Calibration):
                shared = calibrated(self.source, set(layers), on_batch)
            else:
                shared = _from_disk(self.source, layers, model.device)
            with ranks.together():
                results = quantize_block(tensors, shared, self.method)
                stored = _for_checkpoint(model, tensors, results, self.targets.packed, self.method.scheme)
                notes = [dataclasses.asdict(results[layer].report) for layer in layers]
                if ranks.first:
                    self.shards.write(block, stored, notes)
        model.release(tensors)
        return {key: tensor.to(model.device) for key, tensor in stored.items()}, [LayerReport(**n) for n in notes]

    def _block(self, block: int, bar: Bar) -> list[LayerReport]:
        def show(start: float, share: float) -> None:
            bar.update(block + start + 0.4 * share, f"block {block}")

        model, (stored, reports) = self.job.model, self._quantized(block, partial(show, 0.0))
        model.place(tensors := model.from_checkpoint(unpack_layers(stored, self.method.scheme)))
        if isinstance(self.source, Calibration) and block + 1 < len(model.blocks):
            self.source.advance(partial(show, 0.6))
        self.held_out.after.run()
        model.release(tensors)
        show(1.0, 0.0)
        return reports

    def finish(self) -> QuantizationReport:
        model, ranks, held_out, depth = self.job.model, self.job.ranks, self.held_out, len(self.targets.blocks)
        if done := sum(map(self.shards.has, range(depth))):
            log.info("Continuing: %d of %d blocks are quantized already.", done, depth)
        model.place(outside := model.read(None))
        with progress("Quantizing", depth) as bar:
            layers = [report for block in range(depth) for report in self._block(block, bar)]
        before, after, size = *map(held_out.perplexity, (held_out.before, held_out.after)), 0
        with ranks.together():
            if ranks.first:
                self.shards.write(None, model.to_checkpoint(outside))
                size = self.shards.written_bytes()
                config = quantization_config(self.method.scheme, self.targets.ignored_modules(model))
                self.shards.finish(
                    model, self.job.tokenizer, {"quantization_config": config} if self.targets.packed else {}
                )
        return QuantizationReport(layers, model.stored_bytes(), max(ranks.gather(size)), before, after, held_out.tokens)

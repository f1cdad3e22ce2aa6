"""Take calibration samples through a streamed model, and gather each block's Hessians or histograms."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.atlas.zones import sparse_gram_wins
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.compat import torch_internals
from sparsetrain.compress.activations import Activations, Enough
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.histogram import Histogram
from sparsetrain.compress.layers import Layer, Watcher, find_layers
from sparsetrain.compress.samples import batched
from sparsetrain.models.streamed import StreamedModel
from sparsetrain.ops.gram import packed

_PROBED_TOKENS = 128
TOKENS_PER_BATCH = {"cuda": 16384, "cpu": 2048}

OnBatch = Callable[[float], None]


class Group(NamedTuple):
    """Layers that always meet the same input. The first one names their Hessian."""

    layers: list[Layer]
    sparse: bool = False
    """Whether that input has so many zeros that it goes through TwELL."""

    @property
    def name(self) -> str:
        return self.layers[0].name


class Calibration:
    """A short probe, the same on every rank, goes ahead of the samples and finds which layers share an input."""

    def __init__(
        self, model: StreamedModel, samples: Sequence[Tensor], batch_size: int | None, ranks: Ranks
    ) -> None:
        self._model, self._ranks, self._block, self._sequences = model, ranks, 0, len(samples)
        tokens = (
            batch_size * max(map(len, samples))
            if batch_size
            else TOKENS_PER_BATCH[model.device.type]
        )
        self._samples = Activations(model, batched(samples[ranks.rank :: ranks.size], tokens))
        self._probe = Activations(model, [max(samples, key=len)[None, :_PROBED_TOKENS]])
        self._last: Layer | None = None

    def groups(self) -> list[Group]:
        """Of the next block, which must be loaded, in the order of their use."""
        layers, met, calls = find_layers(self._model, self._block), defaultdict(list), []

        def meet(layer: Layer, x: Tensor) -> None:
            met[layer].append(
                (x, torch_internals.version_counter(x))
            )  # holding x keeps its address from being used again
            calls.append(layer)

        self._probe.run(Watcher(self._model, layers, meet), advance=False)
        steady = len(calls) == len(met) == len(layers) and not any(
            "expert" in layer.name for layer in layers
        )
        self._last = calls[-1] if steady and calls else None
        same = defaultdict(list)
        for layer, inputs in met.items():
            places = [
                (x.data_ptr(), x.flatten(0, -2).stride(), x.numel(), layer.inputs, at)
                for x, at in inputs
            ]
            same[tuple(places) if all(x.numel() for x, _ in inputs) else layer].append(layer)
        groups = []
        for members in same.values():
            x = met[members[0]][0][0]
            sparse = x.numel() > 0 and sparse_gram_wins(x.count_nonzero().item() / x.numel())
            groups.append(Group(members, sparse))
        return groups + [Group([layer]) for layer in layers if layer not in met]

    def hessians(
        self, groups: Sequence[Group], advance: bool, on_batch: OnBatch
    ) -> dict[str, Hessian]:
        """Summed over the ranks. With `advance`, the same pass moves the samples past the block."""
        found = {
            group.name: Hessian.zeros(group.layers[0].inputs, self._model.device)
            for group in groups
        }
        sparse = {group.name for group in groups if group.sparse}

        def meet(layer: Layer, x: Tensor) -> None:
            rows = x.reshape(-1, layer.inputs)
            found[layer.name].add(packed(rows) if layer.name in sparse else rows)
            if layer == self._last and not advance:
                raise Enough

        watcher = Watcher(self._model, [group.layers[0] for group in groups], meet)
        self._samples.run(watcher, advance=advance, on_batch=on_batch)
        counts = self._ranks.gather([hessian.tokens for hessian in found.values()])
        for hessian, tokens in zip(found.values(), zip(*counts, strict=True), strict=True):
            hessian.tokens, hessian.sequences = sum(tokens), self._sequences
            if self._ranks.size > 1:
                dist.all_reduce(hessian.matrix)
        for name, hessian in found.items():
            if not torch.isfinite(hessian.matrix.diagonal()).all():
                raise self._not_finite(name)
        if advance:
            self._step()
        return found

    def histogram(self, group: Group, on_batch: OnBatch) -> Histogram:
        """Of one input of the next block, summed over the ranks."""
        found = Histogram(self._model.device)

        def meet(layer: Layer, x: Tensor) -> None:
            found.add(x)
            if self._last is not None:  # then no layer is called twice
                raise Enough

        self._samples.run(
            Watcher(self._model, group.layers[:1], meet), advance=False, on_batch=on_batch
        )
        if self._ranks.size > 1:
            dist.all_reduce(found.counts)
        if not found.finite:
            raise self._not_finite(group.name)
        return found

    def _not_finite(self, name: str) -> UserError:
        hint = "" if self._model.dtype == torch.float32 else ", or need --dtype fp32"
        return UserError(
            f"The input of {name} is not finite. The weights before it are damaged{hint}."
        )

    def advance(self, on_batch: OnBatch) -> None:
        """Move the samples past the next block, with whatever weights it has now."""
        self._samples.run(on_batch=on_batch)
        self._step()

    def _step(self) -> None:
        self._probe.run()
        if not self._block:
            self._probe.check_order()
        self._block += 1

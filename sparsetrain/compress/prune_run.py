"""Pruning of each block of a model, into ordinary tensors with zeros."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from sparsetrain.compress.evidence import Evidence, Shared
from sparsetrain.compress.hessian import Hessian
from sparsetrain.compress.job import Job
from sparsetrain.compress.layer_pruning import Method, prune_group
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.report import PrunedLayer, PruningReport
from sparsetrain.compress.rewrite import Notes, Rewrite
from sparsetrain.compress.thresholder import Thresholder


def _with_thresholds(report: PruningReport, thresholder: Thresholder) -> PruningReport:
    found = {layer.name: dataclasses.asdict(layer) for layer in thresholder.layers}
    return dataclasses.replace(
        report,
        layers=[dataclasses.replace(layer, **found.get(layer.name, {})) for layer in report.layers],
        calibration_activation_sparsity=thresholder.calibration_sparsity(),
        activation_sparsity=thresholder.held_out_sparsity(),
    )


class Run(Rewrite):
    label = "Pruning"

    def __init__(
        self,
        job: Job,
        method: Method,
        blocks: Sequence[Sequence[Layer]],
        evidence: Evidence,
        thresholder: Thresholder | None,
    ) -> None:
        super().__init__(job, blocks, evidence, thresholder)
        self._method = method

    def change(
        self, layers: Sequence[Layer], tensors: Mapping[str, Tensor], shared: Shared
    ) -> tuple[dict[str, Tensor], Notes]:
        groups: Iterable[tuple[list[Layer], Hessian | None]]
        groups = (([layer], None) for layer in layers) if self.evidence.source is None else shared
        pruned, reports = (
            {name: torch.empty_like(tensors[name]) for name in {x.parameter for x in layers}},
            {},
        )
        for members, hessian in groups:
            found = prune_group(
                {x.name: x.weight(tensors[x.parameter]) for x in members}, hessian, self._method
            )
            for layer in members:
                weight, reports[layer] = found[layer.name]
                layer.weight(pruned[layer.parameter]).copy_(weight)
        stored = self.job.model.to_checkpoint({**tensors, **pruned})
        return stored, [dataclasses.asdict(reports[layer]) for layer in layers]

    def finish(self) -> PruningReport:
        notes, _, before, after = self.write({})
        layers, parameters = (
            [PrunedLayer(**note) for note in notes],
            self.job.model.module.parameters(),
        )
        report = PruningReport(
            layers=layers,
            method=self._method.name,
            sparsity=sum(layer.zeros for layer in layers) / sum(layer.weights for layer in layers),
            parameters=sum(parameter.numel() for parameter in parameters),
            perplexity_before=before,
            perplexity_after=after,
            held_out_tokens=self.evidence.held_out.tokens,
        )
        return report if self.thresholder is None else _with_thresholds(report, self.thresholder)

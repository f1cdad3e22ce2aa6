"""Activation thresholds by the book, and what each rank runs."""

from collections import Counter

import torch

from sparsetrain import compress
from sparsetrain.models.thresholds import read_thresholds


class ByTheBook:
    """Hooks a stock model for good, compares in fp64, and counts."""

    def __init__(self, model, thresholds=None):
        self.zeros, self.inputs, self.outputs = Counter(), Counter(), {}
        for name, threshold in (
            read_thresholds(model.config) if thresholds is None else thresholds
        ).items():

            def cut(layer, args, name=name, threshold=threshold):
                small = args[0].double().abs() <= threshold
                self.zeros[name] += int(small.sum())
                self.inputs[name] += small.numel()
                self.outputs[name] = layer.weight.numel() // small.shape[-1]
                return torch.where(small, 0, args[0])

            model.get_submodule(name).register_forward_pre_hook(cut)

    def by_layer(self):
        return {name: self.zeros[name] / count for name, count in self.inputs.items()}

    def sparsity(self):
        skipped, held = (
            sum(x[name] * self.outputs[name] for name in x) for x in (self.zeros, self.inputs)
        )
        return skipped / held


def thresholds_on_ranks(*arguments, ranks, **keywords):
    return compress.calibrate_thresholds(*arguments, device="cpu", **keywords)

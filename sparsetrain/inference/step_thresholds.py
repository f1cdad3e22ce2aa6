"""A model's activation thresholds, put into the twin that makes its decoding steps."""

from typing import Any

import torch

from sparsetrain.inference.packing.fused_linear import JointPart
from sparsetrain.nn.thresholded import Thresholded


class StepThresholds:
    """Replaces layers of `twin`. Those that share a product and a threshold still share the product."""

    def __init__(self, twin: Any, thresholds: dict[str, float]) -> None:
        self._layers: list[Thresholded] = []
        layers = {name: twin.get_submodule(name) for name in thresholds}
        of_joint: dict[Any, list[float]] = {}
        for name, layer in layers.items():
            if isinstance(layer, JointPart):
                of_joint.setdefault(layer.joint, []).append(thresholds[name])
        shared = {
            joint for joint, own in of_joint.items() if own == own[:1] * (len(joint.edges) - 1)
        }
        for joint in shared:
            joint.product = self._wrapped(twin, joint.product, of_joint[joint][0])
        for name, layer in layers.items():
            if getattr(layer, "joint", None) not in shared:
                twin.set_submodule(name, self._wrapped(twin, layer, thresholds[name]))

    def _wrapped(self, twin: Any, layer: Any, threshold: float) -> Thresholded:
        self._layers.append(Thresholded(layer, threshold, twin.device, twin.dtype))
        return self._layers[-1]

    def start_counting(self) -> None:
        if self._layers:
            torch._foreach_zero_([layer.tally for layer in self._layers])

    def sparsity(self) -> float | None:
        """The share of the thresholded layers' weights that met a zero. None if they saw no token."""
        if not self._layers:
            return None
        outputs = torch.tensor([[layer.outputs] for layer in self._layers])
        used, weights = (
            (torch.stack([layer.tally for layer in self._layers]).cpu() * outputs).sum(0).tolist()
        )
        return 1 - used / weights if weights else None

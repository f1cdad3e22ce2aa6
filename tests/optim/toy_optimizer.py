"""The smallest useful `MatrixOptimizer`, which shows what a new optimizer has to provide."""

import torch

from sparsetrain.common.versions import format_header
from sparsetrain.optim.matrix_optimizer import MatrixOptimizer
from sparsetrain.optim.registry import OPTIMIZERS


class NormalizedMomentum(MatrixOptimizer):
    """Moves each whole matrix by `lr` along its momentum, in the Frobenius norm."""

    name = "toy"
    state_header = format_header(name, 1)
    row_state = ("momentum",)

    @staticmethod
    def state_shapes(rows, columns):
        return {"momentum": (rows, columns)}

    def compute_updates(self, batch, group):
        beta, _ = group["betas"]
        momentum = batch.state["momentum"].lerp_(batch.gradients, (1 - beta) * batch.mask)
        norms = torch.linalg.matrix_norm(momentum, keepdim=True)
        return momentum * (-group["lr"] * batch.mask / (norms + group["eps"]))


def register_toy_optimizer(monkeypatch, ranks=None, records=None):
    """Add the optimizer's line to the table. This is also a patch for `train_patched`."""
    monkeypatch.setitem(OPTIMIZERS, "toy", lambda: NormalizedMomentum)

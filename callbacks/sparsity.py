"""Log how sparse each layer is, and which path it runs on."""

import torch
from lightning.pytorch import LightningModule, Trainer

from sparsetrain.callbacks.control import SparsityControl, step_statistics
from sparsetrain.callbacks.reporter import Histogram, Reporter, Row
from sparsetrain.common.errors import UserError

_EDGES = [
    half / 2 for half in range(-14, 1)
]  # log10 of the share of tokens on which a neuron fired


class SparsityLogger(Reporter):
    """Log non-zeros, dead neurons and the path of each layer, the L1 coefficient, and a firing histogram.

    Needs a `SparsityControl` in the same Trainer. To watch without a penalty, give that one `coefficient=0`.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not any(isinstance(callback, SparsityControl) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            raise UserError("SparsityLogger needs a SparsityControl among the Trainer's callbacks.")

    def _metrics(self, trainer: Trainer, module: LightningModule) -> Row:
        statistics = step_statistics(trainer)
        if statistics is None:
            return {}
        nonzeros, dead = statistics.nonzeros.tolist(), statistics.dead.tolist()
        sparse = [int(path == "sparse") for path in statistics.paths]
        logs = (
            torch.cat(statistics.rates).cpu().log10().clamp(_EDGES[0], _EDGES[-1])
        )  # silent ones come first
        row: Row = {
            "sparsity/nonzeros": sum(nonzeros) / len(nonzeros),
            "sparsity/dead": sum(dead) / len(dead),
            "sparsity/coefficient": statistics.coefficient.item(),
            "sparsity/sparse_layers": sum(sparse),
            "sparsity/log10_firing_rate": Histogram(
                logs.histogram(torch.tensor(_EDGES)).hist.int().tolist(), _EDGES
            ),
        }
        if statistics.silu_share:
            row["sparsity/silu_share"] = statistics.silu_share
        for name, values in {"nonzeros": nonzeros, "dead": dead, "sparse_path": sparse}.items():
            row |= {f"{name}/layer_{layer:02d}": value for layer, value in enumerate(values)}
        return row

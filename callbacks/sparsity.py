"""The Lightning callback that logs how sparse each FFN is, and which path it runs on."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sparsetrain.callbacks.control import find_sparsity_control, step_statistics
from sparsetrain.callbacks.reporter import Histogram, MetricsRow, Reporter
from sparsetrain.common.errors import UserError

# The histogram's bin edges, in log10 of a neuron's firing rate: -7, -6.5, ..., 0.
_BIN_EDGES = [half_decades / 2 for half_decades in range(-14, 1)]


class SparsityLogger(Reporter):
    """Logs the sparsity of the module's FFNs.

    For the whole model, it logs under `sparsity/` the non-zeros per token, the share of dead
    neurons, the L1 coefficient, the number of FFNs on the sparse path and a histogram of firing
    rates. For each FFN, it logs `nonzeros/layer_NN`, `dead/layer_NN` and `sparse_path/layer_NN`,
    and with `per_layer` also `coefficient/layer_NN`.

    It takes no arguments, and needs a `SparsityControl` in the same Trainer. To watch a model
    without penalizing it, set `coefficient=0` in the settings of that callback.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if find_sparsity_control(trainer) is None:
            raise UserError("SparsityLogger needs a SparsityControl among the Trainer's callbacks.")

    def _metrics(self, trainer: Trainer, module: LightningModule) -> MetricsRow:
        statistics = step_statistics(trainer)
        if statistics is None:
            return {}
        nonzeros = statistics.nonzeros.tolist()
        dead = statistics.dead.tolist()
        on_sparse_path = [int(path == "sparse") for path in statistics.paths]
        row: MetricsRow = {
            "sparsity/nonzeros": sum(nonzeros) / len(nonzeros),
            "sparsity/dead": sum(dead) / len(dead),
            "sparsity/coefficient": statistics.coefficient.mean().item(),
            "sparsity/sparse_layers": sum(on_sparse_path),
            "sparsity/log10_firing_rate": _firing_histogram(statistics.rates),
        }
        if statistics.silu_share:
            row["sparsity/silu_share"] = statistics.silu_share
        per_layer = {"nonzeros": nonzeros, "dead": dead, "sparse_path": on_sparse_path}
        if statistics.coefficient.dim():
            per_layer["coefficient"] = statistics.coefficient.tolist()
        for name, values in per_layer.items():
            for layer, value in enumerate(values):
                row[f"{name}/layer_{layer:02d}"] = value
        return row


def _firing_histogram(rates: list[Tensor]) -> Histogram:
    """Bin all FFNs' neurons by log10 of their firing rate. Silent ones go into the first bin."""
    log_rates = torch.cat(rates).cpu().log10().clamp(_BIN_EDGES[0], _BIN_EDGES[-1])
    counts = log_rates.histogram(torch.tensor(_BIN_EDGES)).hist
    return Histogram(counts.int().tolist(), _BIN_EDGES)

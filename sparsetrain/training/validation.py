"""The loss on the held-out split."""

import torch
from lightning.pytorch import LightningModule, Trainer

from sparsetrain.callbacks.reporter import Reporter, Row
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.schema import TrainSettings
from sparsetrain.data.mixture import Mixture


class Validation(Reporter):
    """Runs inside a step's row. Lightning's own loop counts its interval in micro-batches."""

    def __init__(self, held_out: Mixture, settings: TrainSettings, ranks: Ranks) -> None:
        self._held_out, self._settings, self._ranks = held_out, settings, ranks

    def _wants_row(self, step: int) -> bool:
        return step % self._settings.validate_every == 0 or step == self._settings.steps

    def _metrics(self, trainer: Trainer, module: LightningModule) -> Row:
        if not self._wants_row(trainer.global_step):
            return {}
        ranks, count = (
            self._ranks,
            min(self._settings.validation_sequences, sum(self._held_out.sizes)),
        )
        size = self._settings.split(ranks.size)[0]
        total = torch.zeros((), dtype=torch.float64, device=module.device)
        module.eval()
        # A few batches do not repay compiling a second graph, and a third for the last one's size.
        with (
            torch.no_grad(),
            torch.compiler.set_stance("eager_on_recompile"),
            trainer.precision_plugin.forward_context(),
        ):
            for turn in range(0, count, size * ranks.size):
                positions = range(count)[turn + ranks.rank * size :][:size]
                # A rank with nothing left still runs, unweighted: ZeRO-3 needs its shards.
                batch = trainer.strategy.batch_to_device(self._held_out.batch(positions or [0]))
                total += module(batch).double() * len(positions)
        module.train()
        loss = torch.tensor(sum(ranks.gather(total.item())) / count, dtype=torch.float64)
        return {"val/loss": loss.item(), "val/perplexity": loss.exp().item()}

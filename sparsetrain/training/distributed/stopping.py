"""Turn a signal to any rank into a stop of all, at the end of one and the same step."""

import logging
import signal
import threading
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from sparsetrain.callbacks.reporter import Reporter, Row
from sparsetrain.common.ranks import Ranks
from sparsetrain.training.distributed.cluster import early_signals, slurm_job

log = logging.getLogger(__name__)


class Stop(Reporter):
    """Lightning's own handlers save in the middle of a step, or start a collective on one rank alone."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._received = ranks, 0
        self.signal = 0
        """The signal on which all ranks have agreed to stop, if any."""

    def _note(self, number: int, _: object) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = self._received or number

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        # Lightning's check for SIGTERM would make the host wait for the GPU in every micro-batch.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        numbers = [signal.SIGTERM, *([signal.SIGUSR1] if slurm_job() else [])]
        numbers += [
            number
            for number in (signal.SIGINT, signal.SIGHUP)
            if signal.getsignal(number) != signal.SIG_IGN
        ]
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, self._note)  # the Trainer puts the earlier handlers back

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self.signal = self._ranks.all_reduce_max(
                self._received or max(early_signals, default=0)
            )
            if self.signal:
                log.warning("Saving after this step, then stopping.")

    def _wants_row(self, step: int) -> bool:
        return bool(self.signal)

    def _after_row(self, trainer: Trainer, row: Row) -> None:
        trainer.should_stop = bool(self.signal)

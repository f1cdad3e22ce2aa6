"""Turn a signal to any one rank into a stop of all ranks at the end of the same step."""

import logging
import signal
import threading
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from sparsetrain.callbacks.reporter import MetricsRow, Reporter
from sparsetrain.common.ranks import Ranks
from sparsetrain.compat import lightning_internals, torch_internals
from sparsetrain.training.distributed.cluster import signals_before_training, slurm_job_id

log = logging.getLogger(__name__)


class StopOnSignal(Reporter):
    """A callback that ends training after the step in which a rank gets a signal.

    `CheckpointSaver` reads `signal` and saves that step. Lightning's own handlers are replaced,
    because they save in the middle of a step, or start a collective on one rank alone.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.signal = 0
        """The signal on which all ranks have agreed to stop, or 0."""
        self._ranks = ranks
        self._local_signal = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        lightning_internals.disable_sigterm_broadcast(trainer)
        # Only the main thread may set handlers. The Trainer restores the earlier ones at its end.
        if threading.current_thread() is threading.main_thread():
            for number in _stop_signals():
                signal.signal(number, self._handle_signal)

    def _handle_signal(self, number: int, _frame: object) -> None:
        """Remember the first signal. A second Ctrl-C interrupts the run without saving."""
        if number == self._local_signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._local_signal = self._local_signal or number

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The ranks agree once a step, before its last micro-batch.
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            local_signal = self._local_signal or max(signals_before_training, default=0)
            self.signal = self._ranks.all_reduce_max(local_signal)
            if self.signal:
                log.warning("Saving after this step, then stopping.")

    def _wants_row(self, step: int) -> bool:
        return bool(self.signal)

    def _after_row(self, trainer: Trainer, row: MetricsRow) -> None:
        trainer.should_stop = bool(self.signal)


def start_compiler_with_signals_blocked() -> None:
    """Start the compiler's workers so that they outlive a signal that stops the run.

    SLURM, systemd and `timeout` signal every process of a job. The step that must end before the
    run can save would wait forever for a kernel whose worker had died. The workers inherit the
    signal mask, and still exit with this process.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _stop_signals())
    try:
        torch_internals.start_inductor_workers()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _stop_signals() -> list[int]:
    numbers: list[int] = [signal.SIGTERM]
    if slurm_job_id():
        numbers.append(signal.SIGUSR1)
    # These two stay ignored under nohup, and in a rank whose launcher handles Ctrl-C.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            numbers.append(number)
    return numbers

"""The private parts of Lightning that we use.

Each function is handed the Lightning object that it reaches into, so none imports Lightning.
"""

from typing import Any


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    """Return the checkpoint that `Trainer.save_checkpoint` would write, without its barrier."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def set_finished_batches(checkpoint: dict[str, Any], count: int) -> None:
    """Make a checkpoint say that it was saved in `on_train_batch_end` of micro-batch `count`.

    Lightning marks a batch as completed only after that hook, so that counter is one behind.
    """
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
    progress.update(ready=count, started=count, processed=count, completed=count - 1)


def disable_sigterm_broadcast(trainer: Any) -> None:
    """Stop the ranks from polling for SIGTERM, which is a host sync in every micro-batch."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def process_group_backend(strategy: Any) -> str:
    """Return the backend that a distributed strategy uses for its device, such as `nccl`."""
    return strategy._get_process_group_backend()


def wandb_init_arguments(logger: Any) -> dict[str, Any]:
    """Return the dict that a `WandbLogger` will pass to `wandb.init`. Changes to it take effect."""
    return logger._wandb_init


class OptimizerCreationHook:
    """A mixin, to be listed before `DeepSpeedStrategy`, that adds `on_optimizer_created`."""

    def on_optimizer_created(self, optimizer: Any) -> None:
        """Inspect the new optimizer before ZeRO replaces its parameters with flat partitions."""

    def _init_optimizers(self) -> Any:
        optimizer, scheduler = super()._init_optimizers()  # type: ignore[misc]
        self.on_optimizer_created(optimizer)
        return optimizer, scheduler

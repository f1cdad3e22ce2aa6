"""The Lightning strategy for a run's ranks, which have already met."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from sparsetrain.common.ranks import Ranks
from sparsetrain.config.deepspeed_json import deepspeed_config
from sparsetrain.config.schema import TrainSettings
from sparsetrain.training.checkpoints import CheckpointReader
from sparsetrain.training.hardware import Hardware
from sparsetrain.training.zero.strategy import Zero


class _Started(LightningEnvironment):
    """Shows each rank to Lightning as a node with one device, so that it starts nothing and counts nothing."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def node_rank(self) -> int:
        return self._ranks.rank

    def local_rank(self) -> int:
        return 0

    def teardown(self) -> None:
        """The environment variables are not ours to delete."""


def _mean_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP lays its buckets out anew after each start's first step, and a ring's rounding depends on the layout."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    return gathered.then(
        lambda done: done.wait() and bucket.buffer().copy_(sum(parts[1:], parts[0]) / len(parts))
    )


class _Ddp(DDPStrategy):
    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Without Lightning's gathering on rank 0: each rank writes its own blocks of Shampoo's."""
        return optimizer.state_dict()

    def _register_ddp_hooks(self) -> None:
        if self.root_device.type == "cpu" and self.world_size > 2:  # two numbers have only one sum
            self.model.register_comm_hook(None, _mean_in_rank_order)  # type: ignore[operator, union-attr]


def trainer_options(settings: TrainSettings, hardware: Hardware) -> dict[str, Any]:
    """The arguments of a `Trainer` that say where it runs."""
    device, ranks = hardware.device, hardware.ranks
    options: dict[str, Any] = {
        "accelerator": device.type,
        "devices": 1 if device.type == "cpu" else [device.index],
        "num_nodes": ranks.size,
        "accumulate_grad_batches": settings.split(ranks.size)[1],
        "use_distributed_sampler": False,
        "plugins": [CheckpointReader(), _Started(ranks)],
    }
    if hardware.zero_stage:
        return options | {
            "strategy": Zero(deepspeed_config(settings, hardware.precision, ranks.size), hardware)
        }
    if hardware.strategy == "ddp":
        options["strategy"] = _Ddp(gradient_as_bucket_view=True, broadcast_buffers=False)
    return options | {"precision": hardware.lightning_precision}

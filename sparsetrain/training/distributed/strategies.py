"""Set up Lightning's strategy for ranks that are already running and have a process group."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from sparsetrain.common.ranks import Ranks
from sparsetrain.config.deepspeed_json import deepspeed_config
from sparsetrain.config.schema import TrainSettings
from sparsetrain.training.checkpoints import CheckpointReader
from sparsetrain.training.hardware import Hardware
from sparsetrain.training.zero.strategy import ZeroStrategy


def trainer_options(settings: TrainSettings, hardware: Hardware) -> dict[str, Any]:
    """Return the `Trainer` arguments that set its device, ranks, strategy and precision."""
    device = hardware.device
    ranks = hardware.ranks
    options: dict[str, Any] = {
        "accelerator": device.type,
        "devices": 1 if device.type == "cpu" else [device.index],
        "num_nodes": ranks.size,
        "accumulate_grad_batches": settings.micro_batches(ranks.size).per_step,
        "use_distributed_sampler": False,
        "plugins": [CheckpointReader(), RunningRanksEnvironment(ranks)],
    }
    if hardware.zero_stage:
        # This strategy brings its own precision plugin.
        config = deepspeed_config(settings, hardware.precision, ranks.size)
        options["strategy"] = ZeroStrategy(config, hardware)
        return options
    options["precision"] = hardware.lightning_precision
    if hardware.strategy == "ddp":
        options["strategy"] = _ResumableDDP(gradient_as_bucket_view=True, broadcast_buffers=False)
    return options


class RunningRanksEnvironment(LightningEnvironment):
    """Presents each rank to Lightning as a node with one device.

    Lightning then starts no processes, and does not work out the ranks by itself.
    """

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
        """Leave the launcher's environment variables alone, which the base class would delete."""


class _ResumableDDP(DDPStrategy):
    """DDP that saves each rank's own optimizer state, and that resumes bit for bit on CPUs."""

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        # Lightning would gather a matrix optimizer's blocks on rank 0. Each rank writes its own.
        return optimizer.state_dict()

    def configure_ddp(self) -> None:
        super().configure_ddp()
        # On two ranks, the order of a sum cannot change its result.
        if self.root_device.type == "cpu" and self.world_size > 2:
            ddp_model: Any = self.model
            ddp_model.register_comm_hook(None, _average_in_rank_order)


def _average_in_rank_order(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a gradient bucket so that the rounding does not depend on the bucket's layout.

    The rounding of a ring all-reduce does depend on it, and DDP lays out its buckets anew after the
    first step of each start. A resumed run would then differ from an uninterrupted one.
    """
    gradients = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]

    def average(gathered: torch.futures.Future[Any]) -> Tensor:
        gathered.wait()  # This raises if the all-gather failed.
        return bucket.buffer().copy_(sum(gradients[1:], gradients[0]) / len(gradients))

    return dist.all_gather(gradients, bucket.buffer(), async_op=True).get_future().then(average)

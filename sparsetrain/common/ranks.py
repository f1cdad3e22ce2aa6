"""The processes of a run: how they meet, and how they agree on small things without making a GPU wait."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sparsetrain.common.errors import UserError, first_line

T = TypeVar("T")


@functools.lru_cache(maxsize=1)
def _hosts(world: Any) -> Any:
    """A group beside `world` whose messages never touch a device."""
    return dist.new_group(backend="gloo")


@dataclass(frozen=True)
class Ranks:
    """One process's place among all. Every rank must call each method."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    init_method: str = "env://"
    """Where the processes find each other, as torch's `init_method`."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def process_group(self, device: torch.device) -> Iterator[None]:
        """Open torch's process group, unless it is open. After an error it stays so: closing could wait forever."""
        if dist.is_initialized():
            yield
            return
        where: dict[str, Any] = (
            {"init_method": self.init_method} if self.size > 1 else {"store": dist.HashStore()}
        )
        if self.size == 1 or self.init_method.startswith("file:"):  # all are on this node
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if gpu := device.type == "cuda":
            torch.cuda.set_device(device)
            where["device_id"] = device
        try:
            dist.init_process_group(
                "nccl" if gpu else "gloo", rank=self.rank, world_size=self.size, **where
            )
            _hosts(dist.group.WORLD)
        except (RuntimeError, ValueError) as error:
            reason = first_line(error).rstrip(".")
            raise UserError(
                f"Rank {self.rank} of {self.size} could not meet the others: {reason}. Check MASTER_ADDR and "
                "MASTER_PORT, and name the nodes' network in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
            ) from error
        yield
        # A group's threads end with its last reference. One that is still at work when Python exits aborts the process.
        _hosts.cache_clear()
        dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in their order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, _hosts(dist.group.WORLD))
        return values

    def all_reduce_max(self, value: int) -> int:
        """Cheap enough for every step."""
        largest = torch.tensor(value)
        if self.size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, _hosts(dist.group.WORLD))
        return int(largest)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks at the end. What went wrong on one is raised on all, so that none is left waiting."""
        try:
            yield
        except (UserError, OSError) as error:
            self.gather(str(error))
            raise
        if failure := next(filter(None, self.gather("")), None):
            raise UserError(failure)


SINGLE_PROCESS = Ranks()


def launched_ranks() -> Ranks:
    """This process's place in an open process group, or among those that torchrun started."""
    rank, size, local = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    local_rank = int(local) if local.isdecimal() else 0
    if dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size(), local_rank)
    return (
        Ranks(int(rank), int(size), local_rank)
        if rank.isdecimal() and size.isdecimal()
        else SINGLE_PROCESS
    )

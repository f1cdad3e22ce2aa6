"""The processes of a distributed job: their rendezvous, and small collectives between their hosts.

The collectives here run on the CPU, over a gloo group, so they never cause a host sync on a GPU.
"""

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
def _cpu_group(world: Any) -> Any:
    """Return a gloo group of all ranks. `world` is the cache key: a new world needs a new group."""
    return dist.new_group(backend="gloo")


@dataclass(frozen=True)
class Ranks:
    """This process's rank in its job. The methods are collective: every rank must call them.

    Attributes:
        rank: This process's index among all processes.
        size: The number of processes, or world size.
        local_rank: This process's index on its node.
        local_size: The number of processes on this node.
        init_method: The address of the rendezvous, as `init_process_group` takes it.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    init_method: str = "env://"

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def process_group(self, device: torch.device) -> Iterator[None]:
        """Open torch's default process group for the `with` block, unless one is already open.

        After an error the group is left open, because closing it could hang on the other ranks.
        """
        if dist.is_initialized():
            yield
            return
        self._init_process_group(device)
        yield
        # A group's threads end when its last reference is dropped. A thread that is still running
        # when Python exits aborts the process.
        _cpu_group.cache_clear()
        dist.destroy_process_group()

    def _init_process_group(self, device: torch.device) -> None:
        is_alone = self.size == 1
        # A rendezvous through a file means that all ranks are on this node.
        if is_alone or self.init_method.startswith("file:"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        try:
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                init_method=None if is_alone else self.init_method,
                store=dist.HashStore() if is_alone else None,
                rank=self.rank,
                world_size=self.size,
                device_id=device if on_gpu else None,
            )
            _cpu_group(dist.group.WORLD)
        except (RuntimeError, ValueError) as error:
            reason = first_line(error).rstrip(".")
            raise UserError(
                f"Rank {self.rank} of {self.size} could not rendezvous with the others: {reason}. "
                "Check MASTER_ADDR and MASTER_PORT, and name the nodes' network interface in "
                "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
            ) from error

    def gather(self, value: T) -> list[T]:
        """Return every rank's picklable `value` to every rank, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, _cpu_group(dist.group.WORLD))
        return values

    def all_reduce_max(self, value: int) -> int:
        """Return the largest `value` of any rank. This is cheap enough to call at every step."""
        largest = torch.tensor(value)
        if self.size > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, _cpu_group(dist.group.WORLD))
        return int(largest)

    @contextlib.contextmanager
    def fail_together(self) -> Iterator[None]:
        """End the `with` block in a barrier, and fail on all ranks if it failed on any.

        A `UserError` or `OSError` on one rank becomes a `UserError` on the others, so that none of
        them is left waiting in a later collective.
        """
        try:
            yield
        except (UserError, OSError) as error:
            self.gather(str(error))
            raise
        for message in self.gather(""):
            if message:
                raise UserError(message)


SINGLE_PROCESS = Ranks()


def launched_ranks() -> Ranks:
    """Return this process's rank in the open process group, or else the one that torchrun set."""
    local_rank = _integer_variable("LOCAL_RANK") or 0
    if dist.is_initialized():
        return Ranks(rank=dist.get_rank(), size=dist.get_world_size(), local_rank=local_rank)
    rank = _integer_variable("RANK")
    size = _integer_variable("WORLD_SIZE")
    if rank is None or size is None:
        return SINGLE_PROCESS
    return Ranks(rank=rank, size=size, local_rank=local_rank)


def _integer_variable(name: str) -> int | None:
    """Return an environment variable as an integer, or None if it is unset or not a number."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None

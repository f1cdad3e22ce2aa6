"""One rank's part in the step of a set of matrices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.optim.blocks import Block, deal
from sparsetrain.optim.exchange import Exchange
from sparsetrain.optim.preconditioner import Preconditioner

Blocks = dict[str, dict[str, Tensor]]
"""A parameter's state, by the names of its blocks."""


class _Place(NamedTuple):
    block: Block
    round: int
    owner: int
    slot: int


class Plan:
    """A block's whole state lives on the rank that owns it. It is made when a block of its batch first needs it."""

    def __init__(self, matrices: list[Tensor], block_size: int, ranks: Any) -> None:
        """`ranks` is the process group that divides the blocks, or None."""
        self._ranks, self.rank = ranks, 0 if ranks is None else dist.get_rank(ranks)
        self._rounds = deal(
            matrices, block_size, 1 if ranks is None else dist.get_world_size(ranks)
        )
        self.block_size = block_size
        self._preconditioners: dict[int, Preconditioner] = {}
        self.places: dict[Tensor, list[_Place]] = {parameter: [] for parameter in matrices}
        for index, round_ in enumerate(self._rounds):
            for owner, blocks in enumerate(round_.batches):
                for slot, block in enumerate(blocks):
                    self.places[block.parameter].append(_Place(block, index, owner, slot))

    def own_blocks(self, parameter: Tensor) -> list[Block]:
        return [place.block for place in self.places.get(parameter, ()) if place.owner == self.rank]

    def _preconditioner(self, index: int) -> Preconditioner:
        if index not in self._preconditioners:
            shape, dtype, device, batches = self._rounds[index]
            self._preconditioners[index] = Preconditioner(
                len(batches[self.rank]), shape, dtype, device
            )
        return self._preconditioners[index]

    def state_of(self, parameter: Tensor) -> Blocks:
        """Views of the state of this rank's blocks of `parameter`."""
        own = (place for place in self.places[parameter] if place.owner == self.rank)
        return {
            place.block.name: self._preconditioner(place.round).block_state(place.slot)
            for place in own
        }

    def start(self, parameter: Tensor) -> Blocks:
        """Clear that state, and return it."""
        if blocks := self.state_of(parameter):
            torch._foreach_zero_([tensor for state in blocks.values() for tensor in state.values()])
        return blocks

    def step(
        self, exchange: Exchange, sound: Tensor, group: Mapping[str, Any], roots: bool
    ) -> list[int]:
        """Nothing changes unless `sound`, on the device, is true. Returns all ranks' retries and failures of roots."""
        troubles = [(0, 0)]
        for index, round_ in enumerate(self._rounds):
            if not any(
                exchange.has_gradient(block.parameter)
                for blocks in round_.batches
                for block in blocks
            ):
                continue
            stack, taken = exchange.gradients(round_), sound.to(round_.device)
            if present := [
                exchange.has_gradient(block.parameter) for block in round_.batches[self.rank]
            ]:
                counts, preconditioner = taken.expand(len(present)), self._preconditioner(index)
                if not all(present):
                    counts = counts & torch.tensor(present).to(round_.device, non_blocking=True)
                preconditioner.observe(stack, counts, group)
                del stack
                troubles += preconditioner.refresh(group) if roots else []
                stack = preconditioner.updates(counts, group)
            exchange.apply(
                round_, stack, 1 - taken.to(round_.dtype) * (group["lr"] * group["weight_decay"])
            )
        totals = torch.tensor(troubles, device="cpu").sum(0)
        if roots and self._rounds and self._ranks is not None:
            dist.all_reduce(totals := totals.to(self._rounds[0].device), group=self._ranks)
        return totals.tolist()

    def gather(self, parameter: Tensor) -> Blocks:
        """Send the other ranks' blocks of `parameter` to the host memory of rank 0, which returns them."""
        blocks: Blocks = {}
        for block, index, owner, slot in self.places[parameter]:
            if self.rank == owner != 0:
                for tensor in self._preconditioner(index).block_state(slot).values():
                    dist.send(tensor, group=self._ranks, group_dst=0)
            elif self.rank == 0 != owner:
                shape, dtype, device, _ = self._rounds[index]
                state = Preconditioner(1, shape, dtype, device).block_state(0)
                for tensor in state.values():
                    dist.recv(tensor, group=self._ranks, group_src=owner)
                blocks[block.name] = {name: tensor.cpu() for name, tensor in state.items()}
        return blocks

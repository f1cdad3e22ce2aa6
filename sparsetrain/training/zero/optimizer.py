"""Shampoo inside DeepSpeed ZeRO, which hands it flat fp32 partitions with unscaled and clipped gradients."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.nn.shards import shard_of, whole_shape
from sparsetrain.optim import Shampoo, stored
from sparsetrain.optim.exchange import Partitions, Span
from sparsetrain.optim.plan import Plan
from sparsetrain.optim.tally import Tally, is_sound


def _own_span(parameter: Tensor, flat: Tensor) -> Span:
    shard = shard_of(parameter)
    start = shard.start or 0
    return Span(
        start,
        start + len(shard.weights),
        int(shard.weights.storage_offset() - flat.storage_offset()),
    )


def _check_cover(parameter: Tensor, spans: list[Span]) -> None:
    held = sorted(span for span in spans if span.stop > span.start)
    if [0, *(span.stop for span in held)] != [
        *(span.start for span in held),
        whole_shape(parameter).numel(),
    ]:
        raise UserError(
            "Shampoo needs each weight on exactly one rank, and train.deepspeed shards them otherwise."
        )


class ZeroShampoo(Shampoo):
    """AdamW works on its partitions as they are. A matrix's blocks are put together on the ranks that own them.

    It takes a model, whose matrices are then a group of their own. `follow` must come before the first step.
    """

    def follow(self, engine: Any, partitions: Mapping[Tensor, list[Tensor]], ranks: Ranks) -> None:
        """`partitions` has each flat tensor, in the order of their steps, and the parameters that it is a part of."""
        self._engine, self._first, self._counted_skips = engine, next(iter(partitions)), 0
        self._exchanges: dict[Tensor, tuple[Plan, Partitions]] = {}
        matrices, group = self._matrices, self.param_groups[0]
        for flat, parameters in partitions.items():
            if parameters[0] in matrices:
                by_rank = ranks.gather([_own_span(parameter, flat) for parameter in parameters])
                spans = dict(zip(parameters, map(list, zip(*by_rank, strict=True)), strict=True))
                for parameter in parameters:
                    _check_cover(parameter, spans[parameter])
                plan = self._plans[len(self._plans)] = Plan(
                    parameters, group["block_size"], self._ranks
                )
                self._exchanges[flat] = plan, Partitions(flat, spans, plan.rank, self._ranks)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if param_group["precondition"]:
            self._matrices = set(param_group["params"])

    def preconditions(self, tensor: Tensor) -> bool:
        """Of a parameter, or of a flat tensor."""
        return tensor in self._matrices or tensor in self._exchanges

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """ZeRO may call it once for each flat tensor, and shows it only that one."""
        for group in self.param_groups:
            for flat in group["params"]:
                if flat is self._first:
                    norm = self._engine.optimizer._global_grad_norm
                    self._sound = is_sound(torch.as_tensor(norm, device=flat.device))
                    self._roots = bool(self._tally.count_step(self._sound, [group["root_every"]]))
                if flat in self._exchanges:
                    self._step_blocks(*self._exchanges[flat], self._sound, group, self._roots)
                else:
                    self._step_adamw([flat], self._sound, group)

    def counts(self) -> dict[str, int]:
        """With the steps that ZeRO skipped by itself. Under fp16 those only find the loss scale."""
        if not self._engine.fp16_enabled():
            self._tally.count_skips(self._engine.skipped_steps - self._counted_skips)
            self._counted_skips = self._engine.skipped_steps
        return super().counts()

    def own_state(self, parameters: list[Tensor]) -> dict[str, Any]:
        """This rank's part of a plain `state_dict` for `parameters`, without AdamW's."""
        state = {index: self.state[p] for index, p in enumerate(parameters) if self.state.get(p)}
        return {"state": state} | stored.stamped(self.counts())

    def load_own_state(self, parameters: list[Tensor], state_dict: Mapping[str, Any]) -> None:
        self._tally = Tally(stored.read_counts(state_dict))
        for (index, parameter), plan in itertools.product(
            enumerate(parameters), self._plans.values()
        ):
            if parameter in plan.places and (state := state_dict["state"].get(index)):
                stored.check_blocks(state, plan.own_blocks(parameter), index)
                self._restore(parameter, plan, state)

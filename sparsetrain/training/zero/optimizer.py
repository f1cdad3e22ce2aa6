"""Run any `MatrixOptimizer` inside DeepSpeed ZeRO.

ZeRO replaces an optimizer's parameters with flat fp32 partitions, whose gradients it has already
unscaled and clipped. AdamW can step such a partition as it is. A matrix update needs whole blocks,
so each block's gradient is assembled on the rank that owns it, and its update is sent back.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import Ranks
from sparsetrain.compat import deepspeed_internals
from sparsetrain.nn.shards import full_shape, local_shard
from sparsetrain.optim.blocks import BlockAssignment
from sparsetrain.optim.exchange import FlatExchange, ShardSpan
from sparsetrain.optim.matrix_optimizer import MatrixOptimizer


def zero_optimizer_class(optimizer_class: type[MatrixOptimizer]) -> type[MatrixOptimizer]:
    """Return a subclass of `optimizer_class` that runs under ZeRO."""
    return type(f"Zero{optimizer_class.__name__}", (ZeroAdapter, optimizer_class), {})


class ZeroAdapter(MatrixOptimizer):
    """A mixin that makes a matrix optimizer step ZeRO's flat partitions.

    The optimizer must be built from a model, so that the matrices form the first parameter group
    and share no partition with other parameters. Call `attach` before the first step.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # Remember the matrices now, because ZeRO will replace the group's parameters.
        if param_group["precondition"]:
            self._matrices = set(param_group["params"])

    def attach(self, engine: Any, partitions: Mapping[Tensor, list[Tensor]], ranks: Ranks) -> None:
        """Learn how ZeRO has sharded the matrices, and assign their blocks to the ranks.

        Args:
            engine: The `DeepSpeedEngine` that wraps this optimizer.
            partitions: Each flat partition with the parameters that it holds a share of, in the
                order in which ZeRO steps them.
            ranks: The run's ranks, all of which must call this method.
        """
        self._engine = engine
        self._first_partition = next(iter(partitions))
        self._counted_zero_skips = 0
        self._matrix_partitions: dict[Tensor, tuple[BlockAssignment, FlatExchange]] = {}
        for flat, parameters in partitions.items():
            if parameters[0] not in self._matrices:
                continue
            spans = self._gather_spans(flat, parameters, ranks)
            assignment = self._assign_blocks(parameters, self.param_groups[0])
            exchange = FlatExchange(flat, spans, assignment.rank, self._process_group)
            self._matrix_partitions[flat] = assignment, exchange
            # Here the assignments are numbered by partition, not by parameter group.
            self._assignments[len(self._assignments)] = assignment

    def _gather_spans(
        self, flat: Tensor, parameters: list[Tensor], ranks: Ranks
    ) -> dict[Tensor, list[ShardSpan]]:
        """Return the span of each parameter on every rank."""
        by_rank = ranks.gather([_local_span(parameter, flat) for parameter in parameters])
        spans = {}
        for index, parameter in enumerate(parameters):
            spans[parameter] = [rank_spans[index] for rank_spans in by_rank]
            if not _covers_exactly(spans[parameter], full_shape(parameter).numel()):
                raise UserError(
                    f"{self._title()} needs each weight on exactly one rank, but train.deepspeed "
                    "shards the weights in another way."
                )
        return spans

    def has_block_state(self, tensor: Tensor) -> bool:
        """Return whether a parameter or a flat partition gets the matrix update, not AdamW's."""
        return tensor in self._matrices or tensor in self._matrix_partitions

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the flat partitions in `param_groups`.

        ZeRO may call this once for each partition, with only that one in `param_groups`.
        """
        for group in self.param_groups:
            for flat in group["params"]:
                if flat is self._first_partition:
                    norm = deepspeed_internals.current_gradient_norm(self._engine)
                    self._is_valid = self._begin_step(torch.as_tensor(norm, device=flat.device))
                if flat in self._matrix_partitions:
                    assignment, exchange = self._matrix_partitions[flat]
                    self._step_matrices(assignment, exchange, self._is_valid, group)
                else:
                    self._step_adamw([flat], self._is_valid, group)

    def counts(self) -> dict[str, int]:
        """Return the counts, including the steps that ZeRO skipped without calling `step`.

        Under fp16 those are left out, because they only serve to find the loss scale.
        """
        if not self._engine.fp16_enabled():
            self._counters.count_skips(self._engine.skipped_steps - self._counted_zero_skips)
            self._counted_zero_skips = self._engine.skipped_steps
        return super().counts()

    def block_state_dict(self, parameters: list[Tensor]) -> dict[str, Any]:
        """Return this rank's blocks and the counts, laid out as a `state_dict` for `parameters`."""
        state = {index: self.state[p] for index, p in enumerate(parameters) if self.state.get(p)}
        return {"state": state} | self._header_and_counts()

    def load_block_state_dict(
        self, parameters: list[Tensor], state_dict: Mapping[str, Any]
    ) -> None:
        """Load this rank's blocks and the counts from a `state_dict` for `parameters`."""
        self._counters = self._load_counters(state_dict)
        for index, parameter in enumerate(parameters):
            saved = state_dict["state"].get(index)
            for assignment in self._assignments.values():
                if saved and parameter in assignment:
                    self._check_saved_state(parameter, assignment, saved, index)
                    self._restore_state(parameter, assignment, saved)


def _local_span(parameter: Tensor, flat: Tensor) -> ShardSpan:
    """Return which elements of `parameter` lie in this rank's partition `flat`, and where."""
    shard = local_shard(parameter)
    start = shard.start or 0
    flat_offset = int(shard.weights.storage_offset() - flat.storage_offset())
    return ShardSpan(start, start + len(shard.weights), flat_offset)


def _covers_exactly(spans: list[ShardSpan], numel: int) -> bool:
    """Return whether each of `numel` elements lies in exactly one of the spans."""
    nonempty = sorted(span for span in spans if span.stop > span.start)
    starts = [span.start for span in nonempty]
    stops = [span.stop for span in nonempty]
    return [0, *stops] == [*starts, numel]

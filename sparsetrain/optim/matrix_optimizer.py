"""The base class of optimizers that update each weight matrix, or each block of one, as a whole."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from sparsetrain.common.devices import device_guard
from sparsetrain.common.dtensors import is_dtensor, local_part, local_tensor
from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import check_format
from sparsetrain.ops.dtypes import accumulator_dtype
from sparsetrain.optim.adamw import adamw_step, new_adamw_state
from sparsetrain.optim.blocks import (
    BlockAssignment,
    BlockRound,
    BlockStates,
    is_matrix,
    schedule_rounds,
)
from sparsetrain.optim.counters import StepCounters
from sparsetrain.optim.exchange import BlockExchange, DTensorExchange, ReplicatedExchange
from sparsetrain.optim.groups import (
    check_block_count,
    check_foldable,
    check_parameters,
    group_matrices,
    model_param_groups,
    sharded_parameters_error,
    sharding_group,
)
from sparsetrain.optim.settings import OptimSettings, check_adamw_options

BLOCKS_KEY = "blocks"
"""The key under which a matrix's entry in the optimizer's state holds its `BlockStates`."""

# The square of this norm still fits fp32 after it has been summed over many steps.
_MAX_GRADIENT_NORM = 1e15


@dataclasses.dataclass
class BlockBatch:
    """The equal-shaped blocks that one call of `MatrixOptimizer.compute_updates` works on."""

    state: dict[str, Tensor]
    """Each tensor of `state_shapes`, stacked to [blocks, ...]. It is to be updated in place."""
    raw_gradients: Tensor | list[Tensor]
    """Each block's gradient without a copy: read-only, in any dtype and layout, and not masked.

    Use either these or `gradients`. Both can be freed with `del`.
    """
    mask: Tensor
    """[blocks, 1, 1], in the state's dtype: 1 for a block that takes this step, and otherwise 0.

    A block is masked if the step is skipped or its parameter has no gradient. Its `gradients` are
    then zero. Multiply decay rates and the learning rate by the mask, so that such a block keeps
    its state and gets a zero update without a host sync.
    """

    @functools.cached_property
    def gradients(self) -> Tensor:
        """[blocks, rows, columns], in the state's dtype. It may be overwritten."""
        raw = self.raw_gradients
        del self.raw_gradients
        stack = raw if isinstance(raw, Tensor) else torch.stack(raw).to(self.mask.dtype)
        return stack.masked_fill_(self.mask == 0, 0)


class MatrixMemory(NamedTuple):
    """The bytes that a matrix optimizer needs for its matrices, on the rank that needs the most."""

    state: int
    scratch: int


class MatrixOptimizer(Optimizer):
    """An optimizer that gives matrices its subclass's update, and all other parameters AdamW's.

    This class sorts the parameters, cuts the matrices into blocks, divides the blocks among ranks,
    exchanges gradients and updates, applies weight decay, skips steps whose gradients are not
    finite, and saves and loads the state. The state is fp32, or fp64 for fp64 parameters.
    The parameters may be FSDP2's, and training/zero/optimizer.py runs any subclass under ZeRO.

    To add an optimizer, write a subclass that sets `name`, `state_header` and `row_state` and
    implements `state_shapes` and `compute_updates`, and list it in registry.py. The other hooks are
    optional. tests/optim/toy_optimizer.py is a complete example.

    Args:
        params: Parameters, groups of them, or a model. Vectors get AdamW, and so does a group with
            `precondition=False`. A model is sorted into groups by `model_param_groups`.
        lr, betas, eps, weight_decay: As in AdamW.
        process_group: Under DDP, the ranks that divide the blocks' work and state. Under FSDP2 they
            are the ranks that hold the shards.
        **options: The subclass's own defaults for a parameter group. If `block_size` is among them,
            matrices are cut into blocks of at least that size. Otherwise each matrix is one block.
    """

    name: ClassVar[str]
    """The value of `optim.name`. It is also the state dict's extra key and the metrics' prefix."""
    state_header: ClassVar[dict[str, Any]]
    """The state dict's format header, as common/versions.py makes it from `name` and a version."""
    row_state: ClassVar[tuple[str, ...]]
    """The state tensors whose rows belong to the block's rows. `clear_rows` zeroes rows of them."""
    extra_counters: ClassVar[tuple[str, ...]] = ()
    """The keys that `counts` returns after `steps` and `skipped_steps`."""
    scratch_tensors: ClassVar[int] = 5
    """How many tensors of `scratch_numel` elements a block needs at once, for `estimate_memory`."""
    max_batch_numel: ClassVar[int] = 2**25
    """The limit on the sum of a batch's `scratch_numel`, which bounds a step's scratch memory."""

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        self._process_group = process_group
        counter_names = ("steps", "skipped_steps", *self.extra_counters)
        self._counters = StepCounters(self._title(), dict.fromkeys(counter_names, 0))
        self._checked_parameters: set[Tensor] = set()
        # There is one assignment for each parameter group, under the group's index.
        self._assignments: dict[int, BlockAssignment] = {}
        # `consolidate_state_dict` leaves the other ranks' blocks here for the next `state_dict`.
        self._gathered: dict[Tensor, BlockStates] = {}

        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "precondition": True,
            # torch.distributed.checkpoint restores only keys that a group has. See `state_dict`.
            self.name: self.state_header,
        }
        groups = model_param_groups(params) if isinstance(params, nn.Module) else params
        super().__init__(groups, defaults | options)
        if not any(group_matrices(group) for group in self.param_groups):
            message = f"{self._title()} was given no matrix to precondition, so it is plain AdamW."
            warnings.warn(message, stacklevel=3)

    # What a subclass must implement

    @staticmethod
    def state_shapes(rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        """Return the name and shape of each state tensor of one block. They all start as zeros."""
        raise NotImplementedError

    def compute_updates(self, batch: BlockBatch, group: Mapping[str, Any]) -> Tensor:
        """Advance a batch's state, and return what to add to its weights.

        The result is a contiguous tensor [blocks, rows, columns], in the state's dtype or a
        narrower one. It includes the learning rate and the minus sign, but not weight decay.
        `group` holds the hyperparameters.
        """
        raise NotImplementedError

    # What a subclass may override

    @classmethod
    def fixed_options(cls, settings: OptimSettings) -> dict[str, Any]:
        """Return the constructor's keywords from a config that stay the same for a whole run."""
        return {}

    @classmethod
    def changeable_options(cls, settings: OptimSettings, precision: str) -> dict[str, Any]:
        """Return the keywords that a resumed run takes from its config instead of its checkpoint.

        `precision` is the run's: `bf16`, `fp16` or `fp32`.
        """
        return {}

    @staticmethod
    def scratch_numel(rows: int, columns: int) -> int:
        """Return the elements in the largest temporary tensor that a block's update needs."""
        return rows * columns

    def check_options(self, group: Mapping[str, Any]) -> None:
        """Raise a `UserError` if a hyperparameter of a parameter group is out of range."""
        check_adamw_options(SimpleNamespace(**group), self._title())

    def before_step(self, is_valid: Tensor) -> None:
        """Run once a step on every rank, when the step has been counted and nothing has changed.

        `is_valid` is a bool scalar on the device, which is false if the step is skipped.
        """

    def after_rounds(self, rounds: list[BlockRound], group: Mapping[str, Any]) -> None:
        """Run on every rank once the blocks of `rounds` are updated. It may call collectives."""

    # The step

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, and return the loss that `closure` computed, if there is one.

        A step whose gradients are not all finite changes nothing, and is counted as skipped.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()

        parameters = self._all_parameters()
        # ZeRO swaps flat partitions into the parameter groups after the constructor has run.
        if not parameters or not self._checked_parameters.issuperset(parameters):
            raise sharded_parameters_error(self._title())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if any(gradient.layout != torch.strided for gradient in gradients):
            raise UserError(f"{self._title()} does not support sparse gradients.")
        assignments = [self._group_assignment(index) for index in range(len(self.param_groups))]
        if not gradients:
            return loss

        is_valid = self._begin_step(self._gradient_norm(gradients))
        for assignment, group in zip(assignments, self.param_groups, strict=True):
            self._step_matrices(assignment, self._exchange(assignment), is_valid, group)
            self._step_adamw([p for p in group["params"] if p not in assignment], is_valid, group)
        return loss

    def _gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        """Return the L2 norm of all gradients together, including the other ranks' shards."""
        norm = _total_norm([local_tensor(gradient) for gradient in gradients])
        if any(map(is_dtensor, gradients)):
            dist.all_reduce(norm.square_(), group=self._process_group)
            norm.sqrt_()
        return norm

    def _exchange(self, assignment: BlockAssignment) -> BlockExchange:
        if not any(map(is_dtensor, assignment.matrices)):
            return ReplicatedExchange(assignment.rank, self._process_group)
        # The assignment keeps the exchange, which plans its routes only once.
        if assignment.exchange is None:
            assignment.exchange = DTensorExchange(assignment.matrices, self._process_group)
        return assignment.exchange

    def _begin_step(self, gradient_norm: Tensor) -> Tensor:
        """Count a step, and return a bool scalar on the device that says whether to take it."""
        # ZeRO reports a norm that is not finite as -1.
        is_valid = (gradient_norm >= 0) & (gradient_norm < _MAX_GRADIENT_NORM)
        self._gathered = {}
        self._counters.count_step(is_valid)
        self.before_step(is_valid)
        return is_valid

    def _step_matrices(
        self,
        assignment: BlockAssignment,
        exchange: BlockExchange,
        is_valid: Tensor,
        group: Mapping[str, Any],
    ) -> None:
        for matrix in assignment.matrices:
            if exchange.has_gradient(matrix) and not self.state.get(matrix):
                self.state[matrix] = {BLOCKS_KEY: assignment.reset_block_states(matrix)}
        with device_guard(is_valid.device):
            for round_index in range(len(assignment.rounds)):
                self._step_round(assignment, round_index, exchange, is_valid, group)
            self.after_rounds(assignment.rounds, group)

    def _step_round(
        self,
        assignment: BlockAssignment,
        round_index: int,
        exchange: BlockExchange,
        is_valid: Tensor,
        group: Mapping[str, Any],
    ) -> None:
        """Compute the updates of this rank's batch in one round, and apply those of all ranks."""
        round_ = assignment.rounds[round_index]
        all_blocks = (block for batch in round_.batches for block in batch)
        if not any(exchange.has_gradient(block.parameter) for block in all_blocks):
            return

        is_valid = is_valid.to(round_.device)
        if owned_blocks := round_.batches[assignment.rank]:
            has_gradient = [exchange.has_gradient(block.parameter) for block in owned_blocks]
            active = is_valid.expand(len(owned_blocks))
            if not all(has_gradient):
                active = active & torch.tensor(has_gradient).to(round_.device, non_blocking=True)
            # The batch holds the only reference to the gradients, so a subclass can free them.
            batch = BlockBatch(
                raw_gradients=exchange.collect_gradients(round_),
                state=assignment.batch_state(round_index),
                mask=active[:, None, None].to(round_.dtype),
            )
            updates = self.compute_updates(batch, group)
        else:
            # A rank that owns no block still joins the collective.
            exchange.collect_gradients(round_)
            updates = round_.new_empty(0)
        decay = 1 - is_valid.to(round_.dtype) * (group["lr"] * group["weight_decay"])
        # Without dimensions, the decay would be rounded to the dtype of 16-bit weights and updates.
        exchange.apply_updates(round_, updates, decay.view(1, 1))

    def _step_adamw(
        self, parameters: list[Tensor], is_valid: Tensor, group: Mapping[str, Any]
    ) -> None:
        states = {
            parameter: self.state.get(parameter) or new_adamw_state(parameter)
            for parameter in parameters
            if parameter.grad is not None
        }
        self.state.update(states)
        adamw_step(states, is_valid, group)

    # What a trainer calls

    def counts(self) -> dict[str, int]:
        """Return `steps`, `skipped_steps` and the subclass's own counts so far, of all ranks.

        This is a host sync.
        """
        return self._counters.read()

    @property
    def last_step_skipped(self) -> Tensor | bool:
        """Whether the last step was skipped. After the first step it is a scalar on the device."""
        return self._counters.last_step_skipped

    @torch.no_grad()
    def clear_rows(self, matrix: Tensor, row_mask: Tensor, *, transposed: bool = False) -> None:
        """Zero the `row_state` of the rows of `matrix` for which `row_mask` [rows] is true.

        With `transposed`, the mask is of its columns, which are the outputs of a `Conv1D`.
        """
        for assignment in self._assignments.values():
            if matrix not in assignment or not self.state.get(matrix):
                continue
            states = assignment.block_states(matrix)
            for block in assignment.owned_blocks(matrix):
                mask = row_mask[None, block.columns] if transposed else row_mask[block.rows, None]
                for state_name in self.row_state:
                    states[block.name][state_name].masked_fill_(mask, 0)

    @classmethod
    def estimate_memory(
        cls, matrices: list[Tensor], settings: OptimSettings, world_size: int
    ) -> MatrixMemory:
        """Estimate the fp32 memory for `matrices`, which may be on the meta device."""
        block_size = cls.fixed_options(settings).get("block_size")
        # While DDP all-gathers the updates, a rank holds a padded copy of every rank's batch.
        scratch_tensors = max(cls.scratch_tensors, world_size + 2)
        state_numel = [0] * world_size
        scratch_numel = 0
        for round_ in cls._schedule_rounds(matrices, block_size, world_size):
            block_numel = sum(map(math.prod, cls.state_shapes(*round_.shape).values()))
            for rank, batch in enumerate(round_.batches):
                state_numel[rank] += block_numel * len(batch)
            batch_numel = max(map(len, round_.batches)) * cls.scratch_numel(*round_.shape)
            scratch_numel = max(scratch_numel, batch_numel * scratch_tensors)
        return MatrixMemory(state=4 * max(state_numel), scratch=4 * scratch_numel)

    # Parameter groups and their blocks

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, unless its options or its parameters are refused."""
        # torch fills in the defaults and appends the group. It may stay only if it passes.
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        self._check_group(group)
        self._process_group = sharding_group(group, self._process_group, self._title())
        self.param_groups.append(group)
        self._checked_parameters.update(group["params"])

    @classmethod
    def _title(cls) -> str:
        """Return the optimizer's name as messages write it."""
        return cls.name.capitalize()

    def _all_parameters(self) -> list[Tensor]:
        """Return the parameters in the order in which a state dict numbers them."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _check_group(self, group: Mapping[str, Any]) -> None:
        self.check_options(group)
        check_parameters(group["params"], self._title())
        matrices = group_matrices(group)
        check_block_count(matrices, group.get("block_size"), self._title())
        check_foldable(matrices, self._title())

    @classmethod
    def _schedule_rounds(
        cls, matrices: list[Tensor], block_size: int | None, world_size: int
    ) -> list[BlockRound]:
        check_block_count(matrices, block_size, cls._title())
        return schedule_rounds(
            matrices, block_size, world_size, cls.scratch_numel, cls.max_batch_numel
        )

    def _assign_blocks(self, matrices: list[Tensor], group: Mapping[str, Any]) -> BlockAssignment:
        block_size = group.get("block_size")
        world_size = 1 if self._process_group is None else dist.get_world_size(self._process_group)
        rounds = self._schedule_rounds(matrices, block_size, world_size)
        return BlockAssignment(matrices, block_size, rounds, self.state_shapes, self._process_group)

    def _group_assignment(self, group_index: int) -> BlockAssignment:
        """Return a group's assignment. The first step makes it, when the model is on its device."""
        group = self.param_groups[group_index]
        if group_index not in self._assignments:
            self._check_group(group)
            self._assignments[group_index] = self._assign_blocks(group_matrices(group), group)
        assignment = self._assignments[group_index]

        had_matrices = bool(assignment.matrices)
        has_matrices = bool(group["precondition"]) and any(map(is_matrix, group["params"]))
        if assignment.block_size != group.get("block_size") or had_matrices != has_matrices:
            raise UserError(
                f"{self._title()}'s block_size and precondition cannot change after its first step."
            )
        check_foldable(assignment.matrices, self._title())
        return assignment

    # Saving and loading

    def __getstate__(self) -> dict[str, Any]:
        # torch pickles only `defaults`, `state` and `param_groups`.
        return super().__getstate__() | {
            "_process_group": self._process_group,
            "_counters": self._counters,
            "_checked_parameters": self._checked_parameters,
            "_assignments": self._assignments,
            "_gathered": self._gathered,
        }

    def consolidate_state_dict(self) -> None:
        """Gather all ranks' blocks, so that the next `state_dict` on rank 0 holds them.

        Every rank of `process_group` must call it.
        """
        self._gathered = {
            matrix: assignment.gather_block_states(matrix)
            for assignment in self._assignments.values()
            for matrix in assignment.matrices
            if self.state.get(matrix)
        }

    def state_dict(self) -> dict[str, Any]:
        """Return torch's state dict, with the format header and the counts under `name`.

        With a `process_group`, it holds only this rank's blocks, unless `consolidate_state_dict`
        has just been called.

        Each parameter group holds the header and the counts too, because
        `torch.distributed.checkpoint` keeps nothing but `state` and `param_groups`.
        """
        # Moving or pickling `self.state` turns its views into copies that no step updates.
        for assignment in self._assignments.values():
            for matrix in assignment.matrices:
                if self.state.get(matrix):
                    self.state[matrix] = {BLOCKS_KEY: assignment.block_states(matrix)}

        state_dict = super().state_dict()
        for index, parameter in enumerate(self._all_parameters()):
            if parameter in self._gathered:
                all_blocks = self.state[parameter][BLOCKS_KEY] | self._gathered[parameter]
                state_dict["state"][index] = {BLOCKS_KEY: all_blocks}
        self._gathered = {}
        header = self._header_and_counts()
        for group in state_dict["param_groups"]:
            group[self.name] = dict(header[self.name])
        return state_dict | header

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy a saved state into this optimizer. A state that does not fit changes nothing.

        The state keeps its own dtype, whereas torch's method would cast it to the parameters'.
        """
        counters = self._load_counters(state_dict)
        saved_groups = state_dict["param_groups"]
        saved_sizes = [len(group["params"]) for group in saved_groups]
        if saved_sizes != [len(group["params"]) for group in self.param_groups]:
            raise UserError("The optimizer's state was saved for other parameter groups.")

        # Check everything before changing anything.
        assignments = {}
        to_restore = []
        for group_index, saved_group in enumerate(saved_groups):
            parameters = self.param_groups[group_index]["params"]
            group = saved_group | {"params": parameters}
            self._check_group(group)
            assignment = self._assign_blocks(group_matrices(group), group)
            for parameter, index in zip(parameters, saved_group["params"], strict=True):
                if saved := state_dict["state"].get(index):
                    self._check_saved_state(parameter, assignment, saved, index)
                    to_restore.append((parameter, assignment, saved))
                    # Only a group with state keeps its assignment, because accelerate loads an
                    # empty state dict before it moves the model to its device.
                    assignments[group_index] = assignment

        groups = [group | {self.name: self.state_header} for group in saved_groups]
        super().load_state_dict({"state": {}, "param_groups": groups})
        self._assignments = assignments
        self._counters = counters
        self._gathered = {}
        for parameter, assignment, saved in to_restore:
            self._restore_state(parameter, assignment, saved)

    def _header_and_counts(self) -> dict[str, Any]:
        """Return what a state dict holds besides torch's `state` and `param_groups`."""
        return {self.name: self.state_header | self.counts()}

    def _load_counters(self, state_dict: Mapping[str, Any]) -> StepCounters:
        """Check a state dict's format header, and return the counters that it holds."""
        version = self.state_header["version"]
        first_group: Mapping[str, Any] = next(iter(state_dict.get("param_groups", [])), {})
        saved = state_dict.get(self.name, first_group.get(self.name))
        check_format(saved, self.name, version, "The optimizer's state")
        counts = {key: count for key, count in saved.items() if key not in self.state_header}
        return StepCounters(self._title(), counts)

    def _check_saved_state(
        self, parameter: Tensor, assignment: BlockAssignment, saved: Mapping[str, Any], index: int
    ) -> None:
        """Refuse a saved state that lacks a tensor of the right shape for parameter `index`."""
        if parameter not in assignment:
            expected = {"step": (), "exp_avg": parameter.shape, "exp_avg_sq": parameter.shape}
            if _shapes(saved) != expected:
                raise UserError(
                    f"The optimizer's state does not fit parameter {index}, of shape "
                    f"{tuple(parameter.shape)}."
                )
            return
        for block in assignment.owned_blocks(parameter):
            saved_block = saved.get(BLOCKS_KEY, {}).get(block.name, {})
            if _shapes(saved_block) != self.state_shapes(*block.shape):
                raise UserError(
                    f"The optimizer's state lacks block {block.name} of parameter {index}. It "
                    "comes from another model, or holds only one rank's blocks. To save all "
                    "ranks' blocks, call consolidate_state_dict() before state_dict()."
                )

    def _restore_state(
        self, parameter: Tensor, assignment: BlockAssignment, saved: Mapping[str, Any]
    ) -> None:
        if parameter in assignment:
            block_states = assignment.reset_block_states(parameter)
            self.state[parameter] = {BLOCKS_KEY: block_states}
            for block_name, state in block_states.items():
                _copy_state(state, saved[BLOCKS_KEY][block_name])
        else:
            self.state[parameter] = new_adamw_state(parameter)
            _copy_state(self.state[parameter], saved)


def _total_norm(gradients: list[Tensor]) -> Tensor:
    """Return the L2 norm of all gradients together, summed in fp32 or fp64."""
    norms: list[Tensor] = []
    for dtype in {accumulator_dtype(gradient.dtype) for gradient in gradients}:
        same_dtype = [g for g in gradients if accumulator_dtype(g.dtype) == dtype]
        norms += torch._foreach_norm(same_dtype, 2, dtype=dtype)
    device = gradients[0].device
    return torch.linalg.vector_norm(torch.stack([norm.to(device) for norm in norms]))


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}


def _copy_state(destination: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    for name, tensor in destination.items():
        saved = source[name]
        part = local_tensor(saved) if is_dtensor(saved) else local_part(saved, like=tensor)
        local_tensor(tensor).copy_(part)

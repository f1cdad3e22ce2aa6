"""Shampoo as a `torch.optim.Optimizer`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from sparsetrain.common.devices import device_guard
from sparsetrain.common.errors import UserError
from sparsetrain.ops.dtypes import accumulator_dtype
from sparsetrain.optim import stored
from sparsetrain.optim.adamw import adamw_state, adamw_step
from sparsetrain.optim.blocks import is_matrix
from sparsetrain.optim.exchange import Exchange, Replicas
from sparsetrain.optim.groups import SHARDED, check_folding, check_group, matrices_of, model_groups
from sparsetrain.optim.plan import Blocks, Plan
from sparsetrain.optim.settings import BLOCK_SIZE, DAMPING, ROOT_EVERY
from sparsetrain.optim.tally import Tally, is_sound


def _total_norm(gradients: list[Tensor]) -> Tensor:
    norms: list[Tensor] = []
    for dtype in {accumulator_dtype(gradient.dtype) for gradient in gradients}:
        norms += torch._foreach_norm(
            [g for g in gradients if accumulator_dtype(g.dtype) == dtype], 2, dtype=dtype
        )
    return torch.linalg.vector_norm(torch.stack([norm.to(gradients[0].device) for norm in norms]))


class Shampoo(Optimizer):
    """Blocked Shampoo with Adam grafting for matrices, and AdamW for the rest. Its state is fp32, or fp64 for fp64.

    Args:
        params: Parameters, groups of them, or a model. A group with `precondition=False` gets AdamW, as vectors
            always do. A model's embeddings and head are put in such a group, and its vectors do not decay.
        block_size: Each dimension is cut into as many parts as can each be at least this long.
        root_every: Steps between new inverse roots.
        damping: What is added to a factor's diagonal, as a share of its Frobenius norm.
        low_precision: Form the factors from gradients rounded to bf16, and apply the roots in TF32.
        process_group: Under DDP, the ranks that divide the blocks' work and state.
    """

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        block_size: int = BLOCK_SIZE,
        root_every: int = ROOT_EVERY,
        damping: float = DAMPING,
        low_precision: bool = False,
        process_group: Any = None,
    ) -> None:
        self._ranks, self._tally = process_group, Tally()
        self._known: set[Tensor] = set()
        self._plans: dict[int, Plan] = {}
        self._gathered: dict[Tensor, Blocks] = {}
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "precondition": True,
        }
        defaults |= {"block_size": block_size, "root_every": root_every, "damping": damping}
        groups = model_groups(params) if isinstance(params, nn.Module) else params
        super().__init__(groups, defaults | {"low_precision": low_precision})
        if not any(map(matrices_of, self.param_groups)):
            warnings.warn(
                "Shampoo was given no matrix to precondition, so it is plain AdamW.", stacklevel=2
            )

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_ranks", "_tally", "_known", "_plans", "_gathered")
        return super().__getstate__() | {name: getattr(self, name) for name in ours}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        check_group(group)
        self.param_groups.append(group)
        self._known.update(group["params"])

    def _plan(self, index: int) -> Plan:
        """Made at first use, when the parameters are on their device."""
        group = self.param_groups[index]
        if index not in self._plans:
            check_group(group)
            self._plans[index] = Plan(matrices_of(group), group["block_size"], self._ranks)
        plan = self._plans[index]
        has_matrices = group["precondition"] and any(map(is_matrix, group["params"]))
        if (plan.block_size, bool(plan.places)) != (group["block_size"], bool(has_matrices)):
            raise UserError(
                "Shampoo's block_size and precondition cannot change after its first step."
            )
        check_folding(plan.places)
        return plan

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A step whose gradients are not all finite changes nothing, and is counted."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if not parameters or not self._known.issuperset(
            parameters
        ):  # ZeRO puts flat partitions in their place
            raise UserError(SHARDED)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if any(gradient.layout != torch.strided for gradient in gradients):
            raise UserError("Shampoo takes no sparse gradients.")
        plans = [self._plan(index) for index in range(len(self.param_groups))]
        if gradients:
            sound, self._gathered = is_sound(_total_norm(gradients)), {}
            due = self._tally.count_step(
                sound, [group["root_every"] for group in self.param_groups]
            )
            for plan, group in zip(plans, self.param_groups, strict=True):
                self._step_blocks(
                    plan, Replicas(plan.rank, self._ranks), sound, group, group["root_every"] in due
                )
                self._step_adamw([p for p in group["params"] if p not in plan.places], sound, group)
        return loss

    def _step_blocks(
        self, plan: Plan, exchange: Exchange, sound: Tensor, group: dict[str, Any], roots: bool
    ) -> None:
        for parameter in plan.places:
            if exchange.has_gradient(parameter) and not self.state.get(parameter):
                self.state[parameter] = {"blocks": plan.start(parameter)}
        with device_guard(sound.device):
            self._tally.count_roots(*plan.step(exchange, sound, group, roots))

    def _step_adamw(self, parameters: list[Tensor], sound: Tensor, group: dict[str, Any]) -> None:
        states = {p: self.state.get(p) or adamw_state(p) for p in parameters if p.grad is not None}
        self.state.update(states)
        adamw_step(states, sound, group)

    def counts(self) -> dict[str, int]:
        """`steps`, `skipped_steps`, `root_retries` and `root_failures` so far, of all ranks. Waits for the device."""
        return self._tally.counts()

    @torch.no_grad()
    def _clear_rows(self, parameter: Tensor, rows: Tensor) -> None:
        """Forget the moments of a matrix's marked rows. The factors mix all rows, and forget by themselves."""
        for plan in self._plans.values():
            states = (
                plan.state_of(parameter)
                if parameter in plan.places and self.state.get(parameter)
                else {}
            )
            for block in plan.own_blocks(parameter) if states else ():
                for name in ("exp_avg", "exp_avg_sq"):
                    states[block.name][name].masked_fill_(rows[block.rows, None], 0)

    def consolidate_state_dict(self) -> None:
        """Every rank of `process_group` calls it. Rank 0's next `state_dict` then holds all ranks' blocks."""
        plans = self._plans.values()
        self._gathered = {
            p: plan.gather(p) for plan in plans for p in plan.places if self.state.get(p)
        }

    def state_dict(self) -> dict[str, Any]:
        """With a `process_group`, it holds only this rank's blocks, unless they have just been consolidated."""
        for plan in (
            self._plans.values()
        ):  # what moved or pickled `state` has left copies in it, which no step updates
            self.state.update(
                {p: {"blocks": plan.state_of(p)} for p in plan.places if self.state.get(p)}
            )
        result, gathered, self._gathered = super().state_dict(), self._gathered, {}
        for index, parameter in enumerate(
            p for group in self.param_groups for p in group["params"]
        ):
            if parameter in gathered:
                result["state"][index] = {
                    "blocks": self.state[parameter]["blocks"] | gathered[parameter]
                }
        return result | stored.stamped(self.counts())

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies into state of its own type and device. torch's own would cast it to the parameters' type."""
        counts, groups = stored.read_counts(state_dict), state_dict["param_groups"]
        if [len(group["params"]) for group in groups] != [
            len(group["params"]) for group in self.param_groups
        ]:
            raise UserError("The optimizer's state is for other parameter groups.")
        plans, found = {}, []
        for number, (ours, theirs) in enumerate(zip(self.param_groups, groups, strict=True)):
            check_group(group := theirs | {"params": ours["params"]})
            plan = Plan(matrices_of(group), group["block_size"], self._ranks)
            for parameter, index in zip(ours["params"], theirs["params"], strict=True):
                if state := state_dict["state"].get(index):
                    found.append((parameter, plan, state))
                    plans[number] = (
                        plan  # only with state: accelerate loads an empty one before the model moves
                    )
                    if parameter in plan.places:
                        stored.check_blocks(state, plan.own_blocks(parameter), index)
                    else:
                        stored.check_moments(state, parameter, index)
        super().load_state_dict({"state": {}, "param_groups": groups})
        self._plans, self._tally, self._gathered = plans, Tally(counts), {}
        for parameter, plan, state in found:
            self._restore(parameter, plan, state)

    def _restore(self, parameter: Tensor, plan: Plan, state: dict[str, Any]) -> None:
        if parameter in plan.places:
            self.state[parameter] = {"blocks": (blocks := plan.start(parameter))}
            pairs = [(ours, state["blocks"][name]) for name, ours in blocks.items()]
        else:
            self.state[parameter] = adamw_state(parameter)
            pairs = [(self.state[parameter], state)]
        for ours, theirs in pairs:
            for name, tensor in ours.items():
                tensor.copy_(theirs[name])

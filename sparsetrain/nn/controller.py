"""One object that makes a model's blocks sparse and keeps them on their faster path."""

import logging
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sparsetrain.atlas.ffn import cost_model, launch_cost, sparse_cost
from sparsetrain.atlas.zones import ffn_correction
from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import check_format, stamp
from sparsetrain.nn.coefficient import Coefficient
from sparsetrain.nn.paths import PathChooser
from sparsetrain.nn.penalty import ArmPenalty
from sparsetrain.nn.revival import revive
from sparsetrain.nn.settings import SparsitySettings
from sparsetrain.nn.sparse_ffn import SparseFFN
from sparsetrain.ops.ffn.function import uses_hopper_backend

_FORMAT, _VERSION = "sparsity-controller", 1

log = logging.getLogger(__name__)


class StepStatistics(NamedTuple):
    """One optimizer step, over all its micro-batches and ranks. Tensors stay on the device."""

    nonzeros: Tensor
    """[blocks]: per token."""
    dead: Tensor
    """[blocks]: the share of neurons that are dead."""
    rates: list[Tensor]
    """For each block, the share of tokens on which each neuron fired."""
    l1: Tensor
    """The mean over blocks and tokens of Σ|hidden|."""
    coefficient: Tensor
    """What `l1` was weighted by."""
    paths: list[str]
    """The path that each block ran on."""
    silu_share: float = 0.0
    """How much of the activation was SiLU."""


class SparsityController:
    """Add the L1 term to a loss, steer its coefficient, track dead neurons and choose each block's path.

    Create it once the model is on its device. It never makes the GPU wait for the host.

        controller = SparsityController(model, SparsitySettings(target=30))
        controller.attach(loss).backward()  # after every forward pass
        optimizer.step()
        controller.step(optimizer)  # after every optimizer step
    """

    def __init__(
        self, model: nn.Module, settings: SparsitySettings | None = None, *, seed: int = 0
    ) -> None:
        self.settings = settings = settings or SparsitySettings()
        self.blocks = blocks = [
            module for module in model.modules() if isinstance(module, SparseFFN)
        ]
        if not blocks:
            raise UserError(f"{type(model).__name__} has no SparseFFN block to control.")
        settings.check()
        settings.check_width(sum(block.intermediate_size for block in blocks) / len(blocks))
        if settings.coefficient is None and settings.warmup_steps:
            log.warning(
                "sparsity.warmup_steps is for a fixed coefficient. A steered one starts small by itself."
            )
        self._changing = [block for block in blocks if block.silu_share]
        if self._changing and settings.relu_steps is None:
            raise UserError(
                "These blocks start from SiLU. Set relu_steps to the length of their change to ReLU."
            )
        if settings.relu_steps and not self._changing:
            log.warning(
                "No block starts from SiLU, so sparsity.relu_steps only delays the penalty."
            )
        device = blocks[0]._relu_proj.weight.device
        if any(block._relu_proj.weight.device != device for block in blocks):
            raise UserError(
                "The model's blocks are on several devices. To spread a model, use ranks and ZeRO-3."
            )
        self._neurons = torch.tensor([block.intermediate_size for block in blocks], device=device)
        self._hidden = torch.tensor([block.hidden_size for block in blocks], device=device)
        self._gated = torch.tensor(
            [block._layers()[0] is not None for block in blocks], device=device
        )
        shapes = [(block.hidden_size, block.intermediate_size) for block in blocks]
        hopper = settings.path == "auto" and all(
            uses_hopper_backend(device, *shape) for shape in shapes
        )
        self._costs = cost_model(device, hopper)
        corrections = [ffn_correction(device, self._costs.path, *shape) for shape in shapes]
        self._correction = torch.tensor(corrections, device=device)
        self._exists = (
            torch.arange(int(self._neurons.max()), device=device) < self._neurons[:, None]
        )
        self._silent_tokens = torch.zeros_like(self._exists, dtype=torch.int64)
        self._coefficient, self._chooser = Coefficient(settings, device), PathChooser(blocks)
        self._seed, self._steps = seed, 0
        self._sums: Tensor | None = None  # [blocks, width + 3]: firing counts, tokens, Σ l1, calls
        self._follow_change()
        for block in blocks:
            block.path = "sparse" if settings.path == "sparse" and not block.silu_share else "dense"

    def _follow_change(self) -> bool:
        """Bring the activation to where it belongs after the steps so far. Returns whether SiLU is still in it."""
        share = self.settings._silu_share(self._steps)
        for block in self._changing:
            block._set_silu_share(share)
            if not share and self.settings.path == "sparse":
                block.path = "sparse"
        return bool(share and self._changing)

    def attach(self, loss: Tensor, share: float | Tensor = 1.0) -> Tensor:
        """Return `loss` with its value unchanged, and with the L1 term's gradient joined to its own.

        The term is the coefficient times the mean over blocks of `l1`. Scale the result, not the
        argument, for accumulation or fp16; if `loss` is divided already, `share` does the same for the
        term. This also counts the forward pass in the step's statistics.
        """
        if loss.numel() != 1:
            raise UserError(
                f"The loss must be a single number, but it has shape {tuple(loss.shape)}."
            )
        blocks = self.blocks
        firing = pad_sequence([block.firing for block in blocks], batch_first=True).double()
        tokens = torch.stack([block.tokens for block in blocks]).double()
        l1 = torch.stack([block.l1 for block in blocks]) * tokens
        sums = torch.column_stack([firing, tokens, l1, torch.ones_like(tokens)])
        self._sums = sums if self._sums is None else self._sums + sums
        weight = self._coefficient.value(self._steps) * (share / len(blocks))
        return ArmPenalty.apply(loss, weight, [block._penalty_weight for block in blocks])

    def step(self, optimizer: torch.optim.Optimizer | None = None) -> StepStatistics:
        """Close an optimizer step. Every rank must call it. Revived rows lose their state in `optimizer`."""
        sums, self._sums = self._sums, None
        if sums is None:
            raise UserError(
                "SparsityController.step() found no forward pass: call attach(loss) after each one."
            )
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(sums)
        firing, (tokens, l1, calls) = sums[:, :-3], sums[:, -3:].unbind(1)
        self._silent_tokens = torch.where(
            firing > 0, 0, self._silent_tokens + tokens.long()[:, None]
        )
        dead = (self._silent_tokens >= self.settings.dead_after_tokens) & self._exists
        tokens = tokens.clamp(min=1)
        rates = (firing / tokens[:, None]).float()
        statistics = StepStatistics(
            nonzeros=rates.sum(1),
            dead=dead.sum(1) / self._neurons,
            rates=[
                row[: block.intermediate_size]
                for row, block in zip(rates, self.blocks, strict=True)
            ],
            l1=(l1 / tokens).mean().float(),
            coefficient=self._coefficient.value(self._steps),
            paths=[block.path for block in self.blocks],
            silu_share=max(block.silu_share for block in self.blocks),
        )
        # A frozen gate can neither thin out nor be changed.
        trainable = [
            index
            for index, block in enumerate(self.blocks)
            if block._relu_proj.weight.requires_grad
        ]
        if trainable:
            self._coefficient.steer(
                torch.stack([statistics.nonzeros[i] for i in trainable]).mean(), self._steps
            )
        self._steps += 1
        if self._follow_change():
            return statistics
        if self.settings.revive and self._steps % self.settings.revive_every == 0:
            for index in trainable:
                block, seed = self.blocks[index], hash((self._seed, self._steps, index)) % 2**63
                revive(
                    block,
                    dead[index, : block.intermediate_size],
                    self.settings.revive_strength,
                    seed,
                    optimizer,
                )
        if self.settings.path == "auto":
            sizes = self._neurons, self._hidden, tokens / calls, self._gated, self._costs
            costs = (sparse_cost(rates, *sizes) * self._correction).maximum(launch_cost(*sizes))
            self._chooser.update(costs, self._steps)
        return statistics

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only. Take it between steps."""
        return stamp(_FORMAT, _VERSION) | {
            "steps": self._steps,
            "coefficient": self._coefficient.steered,
            "level": self._coefficient.level,
            "silent_tokens": self._silent_tokens,
            "paths": [block.path for block in self.blocks],
            "path_news": self._chooser.news(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_format(state, _FORMAT, _VERSION, "The controller's state")
        if state["silent_tokens"].shape != self._silent_tokens.shape:
            raise UserError("The controller's state was saved for a model with other blocks.")
        device = self._silent_tokens.device
        self._steps, self._silent_tokens = state["steps"], state["silent_tokens"].to(device)
        self._coefficient.steered, self._coefficient.level = (
            state["coefficient"].to(device),
            state["level"].to(device),
        )
        self._follow_change()
        if self.settings.path == "auto":
            if state["path_news"]:
                self._chooser.post(
                    torch.tensor(state["path_news"], dtype=torch.float32, device=device)
                )
            for block, path in zip(self.blocks, state["paths"], strict=True):
                block.path = path

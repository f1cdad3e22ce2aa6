"""The controller that makes a model's FFNs sparse and keeps each of them on its faster path.

`SparsityController.attach` runs after each forward pass, and `SparsityController.step` after each
optimizer step. The L1 penalty itself is in penalty.py.

In tensor shapes, `ffns` is the number of FFNs and `width` is the most neurons that any of them has.
The rows of narrower FFNs are padded with zeros.
"""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer

from sparsetrain.common.devices import kernel_unsupported_reason
from sparsetrain.common.dtensors import compute_device, reshard
from sparsetrain.common.errors import UserError
from sparsetrain.common.versions import check_format, format_header
from sparsetrain.nn.adapters import is_trained, warn_of_dense_path
from sparsetrain.nn.path_costs import PathCosts
from sparsetrain.nn.penalty import L1Coefficient, SetPenaltyWeights
from sparsetrain.nn.revival import revive
from sparsetrain.nn.settings import SparsitySettings
from sparsetrain.nn.shards import list_optimizers
from sparsetrain.nn.sparse_ffn import SparseFFN, find_sparse_ffns

_FORMAT = "sparsity-controller"
_VERSION = 2  # In version 1, the coefficient and its level are always scalars.

# An FFN's cost is its time on the sparse path divided by its time on the dense path. So that no
# FFN flips between paths from batch to batch, costs are smoothed and a path must win by a margin.
_COST_SMOOTHING = 0.1
_SWITCH_MARGIN = 0.04
# Costs are clipped, so that the moving average soon forgets how badly the sparse path once lost.
_MAX_COST = 1.5

log = logging.getLogger(__name__)


class StepStatistics(NamedTuple):
    """The statistics of one optimizer step, over all its micro-batches and ranks.

    The tensors stay on the device.

    Attributes:
        nonzeros: [ffns]. The mean number of neurons that fired per token.
        dead: [ffns]. The share of neurons that are dead.
        rates: For each FFN, [intermediate_size]. The share of tokens on which each neuron fired.
        l1: The mean over FFNs and tokens of Σ|hidden|. With `per_layer` it is each FFN's, [ffns].
        coefficient: The weight that `l1` had in the step, in the shape of `l1`.
        paths: The path that each FFN ran on.
        silu_share: SiLU's share of the activation.
    """

    nonzeros: Tensor
    dead: Tensor
    rates: list[Tensor]
    l1: Tensor
    coefficient: Tensor
    paths: list[str]
    silu_share: float = 0.0


class SparsityController:
    """Makes every `SparseFFN` of a model sparse during training.

    It adds the L1 term to the loss, steers the term's coefficient, tracks and revives dead neurons,
    and chooses each FFN's path. It never makes the GPU wait for the host, except that on a GPU that
    is not in the atlas, the first step times both paths.

        controller = SparsityController(model, SparsitySettings(target=30))
        controller.attach(loss).backward()  # after every forward pass
        optimizer.step()
        controller.step(optimizer)  # after every optimizer step

    Each FFN should run once in a forward pass, since only its last call is counted. FFNs with a
    frozen gate do not count toward the target, unless an adapter on it trains, and are never
    revived.

    Args:
        model: A module that is or contains a `SparseFFN`. It must already be on its device.
        settings: The target and the schedule. The default is `SparsitySettings()`.
        seed: The seed of the noise that revives dead neurons. It must be the same on every rank.

    Attributes:
        settings: The settings in use.
        blocks: The model's FFNs, in the order in which the statistics list them.
    """

    def __init__(
        self, model: nn.Module, settings: SparsitySettings | None = None, *, seed: int = 0
    ) -> None:
        ffns = find_sparse_ffns(model)
        if not ffns:
            raise UserError(f"{type(model).__name__} has no SparseFFN to control.")
        settings = settings or SparsitySettings()
        _check_settings(settings, ffns)
        device = _common_device(ffns)

        self.settings = settings
        self.blocks = ffns
        self._model = model
        self._seed = seed
        self._steps = 0
        self._has_stepped = False  # Unlike `_steps`, this is not restored.
        self._coefficient = L1Coefficient(settings, len(ffns), device)
        # The FFNs that start from SiLU and change to ReLU.
        self._changing = [ffn for ffn in ffns if ffn.silu_share]
        # [ffns, width + 3]: the sums over the current step's forward passes. See `attach`.
        self._sums: Tensor | None = None

        self._neurons = torch.tensor([ffn.intermediate_size for ffn in ffns], device=device)

        # [ffns, width]: which entries are neurons and not padding, and for how many tokens each
        # neuron has not fired.
        width = max(ffn.intermediate_size for ffn in ffns)
        self._exists = torch.arange(width, device=device) < self._neurons[:, None]
        self._silent_tokens = torch.zeros_like(self._exists, dtype=torch.int64)

        self._costs = PathCosts(ffns, device) if settings.path == "auto" else None
        self._chooser = _PathChooser(ffns)

        self._update_silu_share()
        for ffn in ffns:
            ffn.path = "sparse" if settings.path == "sparse" and not ffn.silu_share else "dense"

    def attach(self, loss: Tensor, share: float | Tensor = 1.0) -> Tensor:
        """Add the L1 term's gradient to a loss, and count the forward pass in the statistics.

        Call it after every forward pass. The L1 term is the mean over the FFNs of the coefficient
        times their `l1`. For gradient accumulation or fp16 loss scaling, scale the result and not
        the argument, so that the term is scaled too.

        Args:
            loss: The task's loss, a single number.
            share: A factor for the L1 term alone. If `loss` is already divided for accumulation,
                pass this micro-batch's share of the step's tokens.

        Returns:
            A tensor with the value of `loss`, whose backward pass includes the L1 term's gradient.
        """
        if loss.numel() != 1:
            raise UserError(
                f"The loss must be a single number, but it has shape {tuple(loss.shape)}."
            )
        ffns = self.blocks

        # All sums go into one tensor, so that `step` needs a single all-reduce. An FFN's row holds
        # its neurons' firing counts, its tokens, its Σ|hidden| and its number of calls.
        firing = pad_sequence([ffn.firing for ffn in ffns], batch_first=True).double()
        tokens = torch.stack([ffn.tokens for ffn in ffns]).double()
        l1_sums = torch.stack([ffn.l1 for ffn in ffns]) * tokens
        calls = torch.ones_like(tokens)
        sums = torch.column_stack([firing, tokens, l1_sums, calls])
        self._sums = sums if self._sums is None else self._sums + sums

        coefficient = self._coefficient.value(self._steps) * (share / len(ffns))
        return SetPenaltyWeights.apply(loss, coefficient, [ffn._penalty_weight for ffn in ffns])

    def step(self, optimizer: Optimizer | Iterable[Optimizer] | None = None) -> StepStatistics:
        """Finish an optimizer step: steer the coefficient, revive neurons and choose the paths.

        Call it after every optimizer step, on every rank.

        Args:
            optimizer: The optimizer, or a list of them. Their state is cleared for the rows of
                revived neurons.

        Returns:
            The statistics of the step that has just run.
        """
        optimizers = list_optimizers(optimizer)
        firing, tokens, l1_sums, calls = self._take_step_sums()
        if not self._has_stepped:
            self._has_stepped = True
            self._warn_of_frozen_gates()
        is_dead = self._update_dead_neurons(firing, tokens)

        tokens = tokens.clamp(min=1)  # A mask may have left no token to count.
        rates = (firing / tokens[:, None]).float()  # [ffns, width]
        l1 = l1_sums / tokens
        statistics = StepStatistics(
            nonzeros=rates.sum(1),
            dead=is_dead.sum(1) / self._neurons,
            rates=[rates[index, : ffn.intermediate_size] for index, ffn in enumerate(self.blocks)],
            l1=(l1 if self.settings._steers_each_layer else l1.mean()).float(),
            coefficient=self._coefficient.value(self._steps),
            paths=[ffn.path for ffn in self.blocks],
            silu_share=max(ffn.silu_share for ffn in self.blocks),
        )

        self._steer_coefficient(statistics.nonzeros)
        self._steps += 1
        self._update_silu_share()
        if any(ffn.silu_share for ffn in self._changing):
            # While SiLU has a share, every neuron gets a gradient and there are no zeros to skip.
            return statistics
        if self.settings.revive and self._steps % self.settings.revive_every == 0:
            self._revive_neurons(is_dead, optimizers)
        if self._costs is not None:
            costs = self._costs.predict(rates, tokens / calls).float()
            if _is_distributed():
                # Ranks can differ in their GPUs and timings, and all wait for the slowest.
                dist.all_reduce(costs, dist.ReduceOp.MAX)
            self._chooser.update(costs, self._steps)
        return statistics

    @property
    def _has_attached_loss(self) -> bool:
        """Whether `attach` was called since the last `step`. For the package's own use."""
        return self._sums is not None

    def _take_step_sums(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return what `attach` has summed in this step, added over the ranks, and reset it.

        The results are the firing counts [ffns, width], and the tokens, the Σ|hidden| and the
        number of calls, each [ffns].
        """
        sums = self._sums
        if sums is None:
            raise UserError(
                "SparsityController.step() found no forward pass: call attach(loss) after each one."
            )
        self._sums = None
        if _is_distributed():
            dist.all_reduce(sums)
        tokens, l1_sums, calls = sums[:, -3:].unbind(1)
        return sums[:, :-3], tokens, l1_sums, calls

    def _update_dead_neurons(self, firing: Tensor, tokens: Tensor) -> Tensor:
        """Count the step's tokens for neurons that did not fire. Return is_dead [ffns, width]."""
        silent_tokens = self._silent_tokens + tokens.long()[:, None]
        self._silent_tokens = torch.where(firing > 0, 0, silent_tokens)
        return (self._silent_tokens >= self.settings.dead_after_tokens) & self._exists

    def _trainable_indices(self) -> list[int]:
        """Return the indices of the FFNs whose gate trains. The others cannot become sparser."""
        return [i for i, ffn in enumerate(self.blocks) if is_trained(ffn._relu_proj)]

    def _revivable_indices(self) -> list[int]:
        """Return the indices of the FFNs whose gate's own weight trains.

        A change to a frozen weight would be lost when only the adapters are saved.
        """
        return [i for i, ffn in enumerate(self.blocks) if ffn._relu_proj.weight.requires_grad]

    def _warn_of_frozen_gates(self) -> None:
        """Warn of settings that can have no effect on this model."""
        if self.settings.coefficient is None and not self._trainable_indices():
            log.warning(
                "Every FFN's gate is frozen, so the L1 coefficient is not steered, and "
                "sparsity.target has no effect. With LoRA, put the FFNs' layers in target_modules, "
                "as 'all-linear' does. Or set a fixed sparsity.coefficient."
            )
        if self.settings.revive and not self._revivable_indices():
            log.warning("Every FFN's gate weight is frozen, so sparsity.revive has no effect.")

    def _steer_coefficient(self, nonzeros: Tensor) -> None:
        """Steer the coefficient by the trainable FFNs' entries of `nonzeros` [ffns]."""
        # Indexing with the whole list would copy it to the device, which is a host sync.
        trainable = {index: nonzeros[index] for index in self._trainable_indices()}
        if not trainable:
            return
        if self.settings._steers_each_layer:
            # A frozen FFN counts as being on target, so its coefficient stays where it is.
            on_target = nonzeros.new_full((), self.settings.target)
            observed = torch.stack([trainable.get(i, on_target) for i in range(len(nonzeros))])
        else:
            observed = torch.stack(list(trainable.values())).mean()
        self._coefficient.steer(observed, self._steps)

    def _update_silu_share(self) -> None:
        """Give the FFNs that started from SiLU the activation that is due at the current step."""
        share = self.settings._silu_share_after(self._steps)
        for ffn in self._changing:
            ffn._set_silu_share(share)
            if share == 0 and self.settings.path == "sparse":
                ffn.path = "sparse"

    def _revive_neurons(self, is_dead: Tensor, optimizers: list[Optimizer]) -> None:
        """Revive the neurons that `is_dead` [ffns, width] marks in the trainable FFNs."""
        reshard(self._model)
        for index in self._revivable_indices():
            ffn = self.blocks[index]
            # A tuple of integers has the same hash in every process, so all ranks draw equal noise.
            seed = hash((self._seed, self._steps, index)) % 2**63
            dead_neurons = is_dead[index, : ffn.intermediate_size]
            revive(ffn, dead_neurons, self.settings.revive_strength, seed, *optimizers)

    def state_dict(self) -> dict[str, Any]:
        """Return the controller's state, as tensors and plain values. Call it between steps."""
        return format_header(_FORMAT, _VERSION) | {
            "steps": self._steps,
            "coefficient": self._coefficient.steered,
            "level": self._coefficient.smoothed_error,
            "silent_tokens": self._silent_tokens,
            "paths": [ffn.path for ffn in self.blocks],
            "path_news": self._chooser.last_costs(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the controller, each FFN's activation and, with `path="auto"`, each FFN's path.

        Args:
            state: The result of `state_dict`, from a model whose FFNs have the same sizes.
        """
        check_format(state, _FORMAT, _VERSION, "The controller's state")
        if state["silent_tokens"].shape != self._silent_tokens.shape:
            raise UserError("The controller's state was saved for a model with other FFNs.")
        device = self._silent_tokens.device
        self._steps = state["steps"]
        self._silent_tokens = state["silent_tokens"].to(device)
        self._coefficient.restore(state["coefficient"], state["level"])
        self._update_silu_share()
        if self.settings.path == "auto":
            if state["path_news"]:
                costs = torch.tensor(state["path_news"], dtype=torch.float32, device=device)
                self._chooser.record_costs(costs)
            for ffn, path in zip(self.blocks, state["paths"], strict=True):
                ffn.path = path


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _check_settings(settings: SparsitySettings, ffns: list[SparseFFN]) -> None:
    """Raise if the settings are invalid or do not fit the FFNs, and warn of pointless ones."""
    settings.check()
    widths = [ffn.intermediate_size for ffn in ffns]
    settings.check_width(min(widths) if settings.per_layer else sum(widths) / len(widths))
    if settings.coefficient is None and settings.warmup_steps:
        log.warning(
            "sparsity.warmup_steps applies only to a fixed coefficient. "
            "A steered one starts small by itself."
        )
    starts_from_silu = any(ffn.silu_share for ffn in ffns)
    if starts_from_silu and settings.relu_steps is None:
        raise UserError(
            "These FFNs start from SiLU. Set relu_steps to the length of their change to ReLU."
        )
    if settings.relu_steps and not starts_from_silu:
        log.warning("No FFN starts from SiLU, so sparsity.relu_steps only delays the penalty.")


def _common_device(ffns: list[SparseFFN]) -> torch.device:
    """Return the device that all the FFNs are on."""
    devices = {compute_device(ffn._relu_proj.weight) for ffn in ffns}
    if len(devices) > 1:
        raise UserError(
            "The model's FFNs are on several devices. "
            "To spread a model over devices, use several ranks and ZeRO-3 or FSDP2."
        )
    device = devices.pop()
    if device.type == "meta":
        raise UserError(
            "The model is on the meta device. Make its SparsityController after to_empty()."
        )
    return device


class _PathChooser:
    """Moves each FFN to the path on which it is predicted to be faster.

    The costs are computed on the device, but the host has to choose the path. So the choice uses
    the previous step's costs, which were copied asynchronously, and the GPU never runs out of work.
    """

    def __init__(self, ffns: list[SparseFFN]) -> None:
        self._ffns = ffns
        self._smoothed_costs: Tensor | None = None  # [ffns], on the device
        self._host_copy: Tensor | None = None  # [ffns, 2], as in `record_costs`
        self._copy_done: torch.cuda.Event | None = None

    def update(self, costs: Tensor, step: int) -> None:
        """Choose the paths by the previous step's costs, and record this step's `costs` [ffns]."""
        for index, (cost, itemsize) in enumerate(self.last_costs()):
            ffn = self._ffns[index]
            path = _faster_path(cost, current=ffn.path)
            if path == ffn.path:
                continue
            if path == "sparse":
                reason = _sparse_unsupported_reason(costs.device, itemsize)
                if reason := reason or ffn._adapter_obstacle():
                    warn_of_dense_path(reason)
                    continue
            ffn.path = path
            log.info("Step %d: layer %d moves to the %s path.", step, index, path)

        costs = costs.clamp(max=_MAX_COST)
        if self._smoothed_costs is not None:
            costs = self._smoothed_costs.lerp(costs, _COST_SMOOTHING)
        itemsizes = torch.stack([ffn._itemsize for ffn in self._ffns])
        self.record_costs(torch.stack([costs, itemsizes], dim=1))

    def record_costs(self, table: Tensor) -> None:
        """Start copying `table` to the host, for the next `update`.

        `table` [ffns, 2] holds each FFN's smoothed cost and the bytes per element of its output.
        """
        self._smoothed_costs = table[:, 0]
        self._host_copy = table.to("cpu", non_blocking=True)
        self._copy_done = None
        if table.is_cuda:
            self._copy_done = torch.cuda.current_stream(table.device).record_event()

    def last_costs(self) -> list[list[float]]:
        """Return the table last given to `record_costs`, or an empty list if there was none."""
        if self._copy_done is not None:
            self._copy_done.synchronize()
        return [] if self._host_copy is None else self._host_copy.tolist()


def _faster_path(cost: float, current: str) -> str:
    """Return the path that wins at this cost, or `current` if neither wins by the margin."""
    if cost < 1 - _SWITCH_MARGIN:
        return "sparse"
    if cost > 1 + _SWITCH_MARGIN:
        return "dense"
    return current


def _sparse_unsupported_reason(device: torch.device, itemsize: float) -> str | None:
    """Return why the sparse path has no kernels for elements of `itemsize` bytes, or None."""
    if device.type == "cpu":
        return None  # A CPU's cost model describes the PyTorch reference, which needs no kernels.
    # The kernels support fp16 wherever they support bf16.
    return kernel_unsupported_reason(device, torch.bfloat16 if itemsize == 2 else torch.float32)

"""The settings of sparse training, which are also the `sparsity` section of a config.

Reading a config imports this module, so it must not import torch.
"""

import math
from dataclasses import dataclass

from sparsetrain.common.errors import UserError, one_of, require


@dataclass(kw_only=True)
class SparsitySettings:
    """How a `SparsityController` makes a model sparse. All steps are optimizer steps.

    Attributes:
        target: The non-zeros per token, averaged over the FFNs, that the L1 coefficient is steered
            to reach.
        per_layer: Whether each FFN has its own coefficient, which steers that FFN to `target`. With
            a single coefficient, only the mean reaches it, and layers can drift far apart.
        coefficient: A fixed L1 coefficient. If it is given, `target` and `per_layer` are not used.
        start_step: The number of steps before the L1 penalty starts.
        warmup_steps: The number of steps over which a fixed coefficient then rises from zero.
        relu_steps: The number of steps over which FFNs that start from SiLU change to ReLU. With 0
            they change at once. The penalty does not start until the change is over.
        path: `"auto"` moves each FFN to whichever path is faster. `"dense"` and `"sparse"` force
            that path.
        dead_after_tokens: A neuron is dead once it has not fired for this many tokens.
        revive: Whether the gate rows of dead neurons are reinitialized. None leaves the decision
            to `sparsetrain train`, and means False anywhere else.
        revive_strength: How far each revival moves a row toward fresh noise. 1 replaces the row.
        revive_every: The number of steps between revivals.
    """

    target: float = 30.0
    per_layer: bool = False
    coefficient: float | None = None
    start_step: int = 0
    warmup_steps: int = 0
    relu_steps: int | None = None
    path: str = "auto"
    dead_after_tokens: int = 1_000_000
    revive: bool | None = False
    revive_strength: float = 0.1
    revive_every: int = 1

    def check(self) -> None:
        """Raise `UserError` if a value is out of range."""
        valid_coefficient = self.coefficient is None or 0 <= self.coefficient < math.inf
        require(
            self,
            "sparsity",
            target=(0 < self.target < math.inf, "positive"),
            coefficient=(valid_coefficient, "zero or more"),
            start_step=(self.start_step >= 0, "zero or more"),
            warmup_steps=(self.warmup_steps >= 0, "zero or more"),
            relu_steps=(self.relu_steps is None or self.relu_steps >= 0, "zero (at once) or more"),
            path=one_of(self.path, ("auto", "dense", "sparse")),
            dead_after_tokens=(self.dead_after_tokens > 0, "positive"),
            revive_strength=(0 < self.revive_strength <= 1, "above 0 and at most 1"),
            revive_every=(self.revive_every > 0, "positive"),
        )

    def check_width(self, neurons: float) -> None:
        """Raise `UserError` if FFNs with this many neurons meet the target even when all fire."""
        if self.coefficient is None and self.target >= neurons:
            raise UserError(
                f"sparsity.target is {self.target:g}, but an FFN has only {neurons:g} neurons."
            )

    @property
    def _steers_each_layer(self) -> bool:
        """Whether each FFN has its own steered coefficient. For the package's own use."""
        return self.per_layer and self.coefficient is None

    @property
    def _penalty_start_step(self) -> int:
        """The number of steps without an L1 penalty. For the package's own use."""
        return max(self.start_step, self.relu_steps or 0)

    def _silu_share_after(self, steps_done: int) -> float:
        """Return SiLU's share of the activation after so many steps. For the package's own use."""
        if not self.relu_steps:
            return 0.0
        return max(1 - steps_done / self.relu_steps, 0.0)

"""How a run is made sparse. The same fields are the `sparsity` section of a config."""

import math
from dataclasses import dataclass

from sparsetrain.common.errors import UserError, one_of, require


@dataclass(kw_only=True)
class SparsitySettings:
    """Every interval is in optimizer steps.

    Attributes:
        target: Non-zeros per token, averaged over the blocks, for which the L1 coefficient is steered.
        coefficient: A fixed L1 coefficient. If given, `target` is not used.
        start_step: Steps without any penalty.
        warmup_steps: Steps over which a fixed coefficient then rises from zero.
        relu_steps: Steps over which blocks that start from SiLU change to ReLU. The penalty waits for their end.
        path: `auto` moves each block to whichever path is faster; `dense` and `sparse` force one.
        dead_after_tokens: A neuron is dead once it has been silent for this many tokens.
        revive: Whether dead neurons' gate rows are drawn anew. None is no, unless `sparsetrain train` decides.
        revive_strength: How much of a row is replaced at a time. 1 replaces it whole.
        revive_every: Steps between revivals.
    """

    target: float = 30.0
    coefficient: float | None = None
    start_step: int = 0
    warmup_steps: int = 0
    relu_steps: int | None = None
    path: str = "auto"
    dead_after_tokens: int = 1_000_000
    revive: bool | None = False
    revive_strength: float = 0.1
    revive_every: int = 1

    @property
    def _first_step(self) -> int:
        """How many steps have no penalty."""
        return max(self.start_step, self.relu_steps or 0)

    def _silu_share(self, steps_done: int) -> float:
        return max(1 - steps_done / self.relu_steps, 0.0) if self.relu_steps else 0.0

    def check(self) -> None:
        """Raise `UserError` for a value out of range."""
        require(
            self,
            "sparsity",
            target=(0 < self.target < math.inf, "positive"),
            coefficient=(
                self.coefficient is None or 0 <= self.coefficient < math.inf,
                "zero or more",
            ),
            start_step=(self.start_step >= 0, "zero or more"),
            warmup_steps=(self.warmup_steps >= 0, "zero or more"),
            relu_steps=(self.relu_steps is None or self.relu_steps >= 0, "zero (at once) or more"),
            path=one_of(self.path, ("auto", "dense", "sparse")),
            dead_after_tokens=(self.dead_after_tokens > 0, "positive"),
            revive_strength=(0 < self.revive_strength <= 1, "above 0 and at most 1"),
            revive_every=(self.revive_every > 0, "positive"),
        )

    def check_width(self, neurons: float) -> None:
        """Raise `UserError` if blocks of this many neurons are at the target whatever they do."""
        if self.coefficient is None and self.target >= neurons:
            raise UserError(
                f"sparsity.target is {self.target:g}, but a block has only {neurons:g} neurons."
            )

"""The accumulator of a layer's Hessian XᵀX. Users' pickles name this module, so it must stay."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsetrain import ops
from sparsetrain.common.errors import UserError
from sparsetrain.formats import TwELL


@dataclass(eq=False)
class Hessian:
    """The sum XᵀX over a layer's inputs X, with the counts that other tools scale it by.

    Start with `Hessian.zeros(features)`, and `add` each batch of inputs.
    """

    matrix: Tensor
    """The plain sum XᵀX [features, features] in fp32, neither scaled nor damped."""
    tokens: int = 0
    sequences: int = 0

    @classmethod
    def zeros(cls, features: int, device: torch.device | str | None = None) -> "Hessian":
        """Return an empty Hessian on `device`, for inputs that have `features` features."""
        return cls(torch.zeros(features, features, dtype=torch.float32, device=device))

    def add(self, x: Tensor | TwELL, mask: Tensor | None = None) -> None:
        """Add a batch of inputs to the sum and to the counts.

        Args:
            x: The inputs [sequences, tokens, features], or one sequence [tokens, features].
            mask: One entry for each token of a dense `x`. Tokens where it is zero do not count,
                whatever values they hold.
        """
        if mask is not None:
            mask = torch.as_tensor(mask)
        shape = (len(x.counts), x.width) if isinstance(x, TwELL) else tuple(x.shape)
        if len(shape) < 2 or shape[-1] != len(self.matrix):
            raise UserError(
                f"x has shape {shape}, but this Hessian takes [..., tokens, {len(self.matrix)}]."
            )
        if mask is not None and (isinstance(x, TwELL) or mask.shape != shape[:-1]):
            raise UserError(
                f"mask must have one entry for each token of a dense x, {shape[:-1]}, "
                f"not {tuple(mask.shape)}."
            )

        if isinstance(x, TwELL):
            ops.gram(x, self.matrix)
            self.tokens += shape[0]
            self.sequences += min(shape[0], 1)
            return

        if mask is None:
            rows = x.detach().flatten(0, -2)
            sequences = len(rows) // max(shape[-2], 1)
        else:
            is_token = mask.to(x.device) != 0
            rows = x.detach()[is_token]
            sequences = int(is_token.any(-1).sum())
        ops.gram(rows.float() if rows.dtype == torch.float64 else rows, self.matrix)
        self.tokens += len(rows)
        self.sequences += sequences

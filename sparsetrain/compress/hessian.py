"""XᵀX of a layer's inputs, with the counts that other tools scale it by."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsetrain import ops
from sparsetrain.common.errors import UserError
from sparsetrain.formats import TwELL


@dataclass(eq=False)
class Hessian:
    """Start with `Hessian.zeros(features)`, and `add` each batch of inputs."""

    matrix: Tensor
    """[features, features], fp32: the plain sum XᵀX, neither scaled nor damped."""
    tokens: int = 0
    sequences: int = 0

    @classmethod
    def zeros(cls, features: int, device: torch.device | str | None = None) -> "Hessian":
        return cls(torch.zeros(features, features, dtype=torch.float32, device=device))

    def add(self, x: Tensor | TwELL, mask: Tensor | None = None) -> None:
        """Add x [sequences, tokens, features], or one sequence [tokens, features].

        Tokens where `mask` is zero do not count, whatever they hold.
        """
        mask = None if mask is None else torch.as_tensor(mask)
        shape = (len(x.counts), x.width) if isinstance(x, TwELL) else tuple(x.shape)
        if len(shape) < 2 or shape[-1] != len(self.matrix):
            raise UserError(
                f"x has shape {shape}, but this Hessian takes [..., tokens, {len(self.matrix)}]."
            )
        if mask is not None and (isinstance(x, TwELL) or mask.shape != shape[:-1]):
            raise UserError(
                f"mask must have one entry for each token of a dense x, {shape[:-1]}, not {tuple(mask.shape)}."
            )
        if isinstance(x, TwELL):
            ops.gram(x, self.matrix)
            tokens, sequences = shape[0], min(shape[0], 1)
        else:
            real = None if mask is None else mask.to(x.device) != 0
            rows = x.detach().flatten(0, -2) if real is None else x.detach()[real]
            ops.gram(rows.float() if rows.dtype == torch.float64 else rows, self.matrix)
            tokens = len(rows)
            sequences = tokens // max(shape[-2], 1) if real is None else int(real.any(-1).sum())
        self.tokens += tokens
        self.sequences += sequences

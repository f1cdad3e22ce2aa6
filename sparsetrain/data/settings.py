"""The `data` section of a config."""

import math
from dataclasses import dataclass
from typing import Any

from sparsetrain.common.errors import UserError, require

SMALLEST_VOCABULARY = 257  # every byte, and the end token


@dataclass(kw_only=True)
class DataSettings:
    path: Any = None
    """One source, or a list of them."""
    weights: list[float] | None = None
    text_field: str = "text"
    tokenizer: str | None = None
    vocab_size: int = 32768
    seq_len: int = 2048
    validation_fraction: float = 0.01
    max_tokens: int | None = None
    cache_dir: str | None = None

    @property
    def paths(self) -> list[str]:
        return (
            [] if self.path is None else self.path if isinstance(self.path, list) else [self.path]
        )

    def check(self) -> None:
        """A missing path passes here, so that a config can be looked at without one."""
        require(
            self,
            "data",
            path=(
                all(isinstance(path, str) and path for path in self.paths),
                "a name or a list of names",
            ),
            weights=(all(0 < weight < math.inf for weight in self.weights or ()), "positive"),
            vocab_size=(self.vocab_size >= SMALLEST_VOCABULARY, f"at least {SMALLEST_VOCABULARY}"),
            seq_len=(self.seq_len > 0, "positive"),
            validation_fraction=(0 < self.validation_fraction < 1, "between 0 and 1"),
            max_tokens=(self.max_tokens is None or self.max_tokens > 0, "positive"),
        )
        if self.weights is not None and len(self.weights) != len(self.paths):
            raise UserError(
                f"data.weights has {len(self.weights)} entries, but data.path has {len(self.paths)}."
            )

"""The `model` section of a config."""

from dataclasses import dataclass

from sparsetrain.common.errors import one_of, require


@dataclass(kw_only=True)
class ModelSettings:
    ffn: str = "sparse"
    gated: bool = True
    config: str | None = None
    """A Hugging Face config file, or its folder. It replaces the sizes below."""
    pretrained: str | None = None
    """A Hugging Face folder or Hub name, a run or a checkpoint, to start from. It replaces all keys but `ffn`."""
    hidden_size: int = 768
    intermediate_size: int = 2048
    layers: int = 12
    heads: int = 12
    kv_heads: int | None = None
    tie_embeddings: bool = True
    rope_theta: float = 100_000.0

    def check(self) -> None:
        even_heads = self.heads > 0 and self.hidden_size % (2 * self.heads) == 0
        shared = self.kv_heads is None or (self.kv_heads > 0 and self.heads % self.kv_heads == 0)
        require(
            self,
            "model",
            ffn=one_of(self.ffn, ("sparse", "relu", "silu")),
            config=(
                self.config is None or self.pretrained is None,
                "null if model.pretrained is set",
            ),
            hidden_size=(self.hidden_size > 0, "positive"),
            intermediate_size=(self.intermediate_size > 0, "positive"),
            layers=(self.layers > 0, "positive"),
            heads=(
                even_heads,
                f"such that each gets an even share of model.hidden_size={self.hidden_size}",
            ),
            kv_heads=(shared, f"a divisor of model.heads={self.heads}"),
            rope_theta=(self.rope_theta > 0, "positive"),
        )

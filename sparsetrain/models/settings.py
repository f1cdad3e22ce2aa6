"""The `model` section of a config.

Reading a config imports this module, so it must not import torch or `transformers`.
"""

from dataclasses import dataclass

from sparsetrain.common.errors import UserError, one_of, require


@dataclass(kw_only=True)
class ModelSettings:
    """The model that a run trains. By default it is a Llama of the sizes given here.

    Attributes:
        ffn: `sparse`, or a dense baseline without an L1 term: `relu` or `silu`. Under `silu`, a
            pretrained model with GELU keeps that.
        activation: `relu`, or `relu2` for squared ReLU. It applies unless `ffn` is `silu`.
        gated: Whether a Llama's FFNs have a gate projection. Other families keep their own form.
        config: A Hugging Face config file, or its folder. It replaces the fields from
            `hidden_size` on.
        pretrained: A Hugging Face folder or Hub name, a run or a checkpoint to start from. It
            replaces all fields but `ffn`. A model with squared ReLU keeps it.
        hidden_size: The width of the residual stream.
        intermediate_size: The number of neurons in each FFN.
        layers: The number of decoder layers.
        heads: The number of attention heads.
        kv_heads: The number of key and value heads. None means as many as `heads`.
        tie_embeddings: Whether the LM head shares its weight with the token embeddings.
        rope_theta: The base of the rotary position embeddings.
        qk_norm: Whether each head's queries and keys pass through an RMSNorm, which makes the
            model a Qwen3.
    """

    ffn: str = "sparse"
    activation: str = "relu"
    gated: bool = True
    config: str | None = None
    pretrained: str | None = None
    hidden_size: int = 768
    intermediate_size: int = 2048
    layers: int = 12
    heads: int = 12
    kv_heads: int | None = None
    tie_embeddings: bool = True
    rope_theta: float = 100_000.0
    qk_norm: bool = False

    def check(self) -> None:
        """Raise `UserError` if a value is out of range or contradicts another."""
        at_most_one_source = self.config is None or self.pretrained is None
        # RoPE rotates pairs of features, so each head needs an even number of them.
        even_head_dim = self.heads > 0 and self.hidden_size % (2 * self.heads) == 0
        valid_kv_heads = self.kv_heads is None or (
            self.kv_heads > 0 and self.heads % self.kv_heads == 0
        )
        require(
            self,
            "model",
            ffn=one_of(self.ffn, ("sparse", "relu", "silu")),
            activation=one_of(self.activation, ("relu", "relu2")),
            config=(at_most_one_source, "null if model.pretrained is set"),
            hidden_size=(self.hidden_size > 0, "positive"),
            intermediate_size=(self.intermediate_size > 0, "positive"),
            layers=(self.layers > 0, "positive"),
            heads=(
                even_head_dim,
                f"such that each gets an even share of model.hidden_size={self.hidden_size}",
            ),
            kv_heads=(valid_kv_heads, f"a divisor of model.heads={self.heads}"),
            rope_theta=(self.rope_theta > 0, "positive"),
        )
        if self.qk_norm and not self.gated and self.config is None and self.pretrained is None:
            raise UserError(
                "model.gated=false builds an Arcee, which has no QK-norm. Set model.qk_norm=false."
            )
        if self.activation == "relu2":
            rule = "sparse or relu under model.activation=relu2"
            require(self, "model", ffn=(self.ffn != "silu", rule))

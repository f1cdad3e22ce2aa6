"""Models with random weights, which stand in for the speed of pruned ones and of those trained here."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LlamaConfig

from sparsetrain.common.errors import UserError, suggest
from sparsetrain.models.streamed import skeleton
from sparsetrain.models.thresholds import store_thresholds
from sparsetrain.ops.thresholds import thresholded

_CONSTANT = 8.0  # the first feature of every hidden state, through which a gate gets a threshold
_CALIBRATION_TOKENS = 384


class Shape(NamedTuple):
    hidden: int
    neurons: int
    layers: int
    heads: int
    vocabulary: int
    tied: bool
    batch: int
    """The usual one."""
    relu: bool
    """Whether it is usually a ReLU model, and not a pruned one."""


SHAPES = {
    "13b": Shape(5120, 13824, 40, 40, 32000, tied=False, batch=16, relu=False),
    "7b": Shape(4096, 11008, 32, 32, 32000, tied=False, batch=16, relu=False),
    "1.5b": Shape(2048, 5632, 28, 32, 49152, tied=True, batch=1, relu=True),
    "tiny": Shape(64, 256, 2, 2, 256, tied=False, batch=2, relu=False),
}


def _thresholds(model: Any, ids: Tensor, sparsity: float) -> dict[str, float]:
    """In one pass. As in decoding, the first third of the tokens is left whole."""
    found, prompt = {}, ids.shape[1] // 3

    def fit(name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        sizes = args[0][:, prompt:].abs().flatten().sort().values
        found[name] = sizes[int(sparsity * (len(sizes) - 1))].item()
        return after_prompt(args[0], prompt, found[name])

    layers = {name: layer for name, layer in model.named_modules() if name.endswith("proj")}
    hooks = [layer.register_forward_pre_hook(partial(fit, name)) for name, layer in layers.items()]
    model.model(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


def after_prompt(x: Tensor, prompt: int, threshold: float) -> Tensor:
    """x [batch, tokens, inputs], thresholded as `generate` does it. OPT's one sequence has no batch."""
    return torch.cat([x[..., :prompt, :], thresholded(x[..., prompt:, :], threshold)], -2)


class RandomModel(NamedTuple):
    """It is pruned, has thresholds, or both; or else it is a ReLU model with `nonzeros`."""

    shape: Shape
    sparsity: float | None
    nonzeros: float | None
    activation_sparsity: float | None = None

    def config(self, positions: int) -> LlamaConfig:
        shape = self.shape
        values: dict[str, Any] = {
            "hidden_size": shape.hidden,
            "intermediate_size": shape.neurons,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "vocab_size": shape.vocabulary,
            "tie_word_embeddings": shape.tied,
        }
        return LlamaConfig(
            hidden_act="relu" if self.nonzeros else "silu",
            max_position_embeddings=positions,
            **values,
        )

    @torch.no_grad()
    def build(self, positions: int, device: torch.device, dtype: torch.dtype) -> Any:
        """On the device, and the same each time. Every block matters to the logits, and none swamps the others."""
        model, random = (
            skeleton(self.config(positions), dtype),
            torch.Generator(device).manual_seed(0),
        )
        for name, module in model.named_modules():
            if isinstance(empty := getattr(module, "weight", None), Tensor):
                weight = self._weight(
                    name, torch.randn(empty.shape, generator=random, device=device)
                )
                module.weight = nn.Parameter(weight.to(dtype), False)
        if self.shape.tied:
            model.lm_head.weight = model.model.embed_tokens.weight
            model.model.norm.weight.div_(
                self.shape.hidden
            )  # or each token would all but surely follow itself
        model.to(device)
        if self.nonzeros:
            ids = torch.randint(
                self.shape.vocabulary, (8, _CALIBRATION_TOKENS), generator=random, device=device
            )
            hooks = [
                layer.mlp.register_forward_pre_hook(self._set_threshold)
                for layer in model.model.layers
            ]
            model.model(input_ids=ids[:, :positions], use_cache=False)
            for hook in hooks:
                hook.remove()
        if self.activation_sparsity:
            ids = torch.randint(
                self.shape.vocabulary, (2, positions), generator=random, device=device
            )
            store_thresholds(
                model.config,
                _thresholds(model, ids, self.activation_sparsity),
                self.activation_sparsity,
            )
        return model

    def _weight(self, name: str, normal: Tensor) -> Tensor:
        if normal.dim() == 1:
            return torch.ones_like(normal)
        if name.endswith("embed_tokens"):
            return (
                normal.index_fill_(1, normal.new_zeros(1, dtype=torch.long), _CONSTANT)
                if self.nonzeros
                else normal
            )
        if self.sparsity and name.endswith("proj"):  # by magnitude
            normal.masked_fill_(
                normal.abs() < 2**0.5 * torch.erfinv(torch.tensor(self.sparsity)).item(), 0
            )
        terms = self.nonzeros if self.nonzeros and name.endswith("down_proj") else normal.shape[1]
        normal /= normal.std() * terms**0.5
        if name.endswith(("o_proj", "down_proj")):
            normal /= self.shape.layers**0.5
            if self.nonzeros:
                normal[0] = 0
        return normal

    def _set_threshold(self, mlp: Any, args: tuple[Tensor, ...]) -> None:
        """The constant feature's own random weights make some neurons fire far more often than others."""
        later = args[0][
            :, args[0].shape[1] // 3 :
        ]  # the first tokens, which attend to few others, fire more
        x, gate = later.flatten(0, -2).float(), mlp.gate_proj.weight
        shifts = (x @ gate.float().T / x[:, :1]).flatten().sort(descending=True).values
        gate[:, 0] -= shifts[int(len(x) * (self.nonzeros or 0))]


def choose_subject(
    source: str | None,
    name: str | None,
    layers: int | None,
    sparsity: float | None,
    nonzeros: float | None,
    activation_sparsity: float | None,
    device: torch.device,
) -> str | RandomModel:
    """A model's name, or else a shape of that `name`."""
    if source is not None:
        if (name, layers, sparsity, nonzeros, activation_sparsity) != (None,) * 5:
            raise UserError(
                "--shape, --layers, --nonzeros and the sparsities describe random weights, not a MODEL."
            )
        if source.lower() in SHAPES and not Path(source).exists():
            raise UserError(
                f"{source} is no model. For random weights of that shape, pass --shape {source}."
            )
        return source
    name = name or ("13b" if device.type == "cuda" else "tiny")
    if (shape := SHAPES.get(name.lower())) is None:
        raise UserError(f"There is no --shape {name}. {suggest(name, SHAPES)}")
    if (sparsity, activation_sparsity) != (None, None) and nonzeros is not None:
        raise UserError("Give a sparsity, or --nonzeros for a ReLU model, not both.")
    if (sparsity, nonzeros, activation_sparsity) == (None,) * 3:
        sparsity, nonzeros = (None, 30.0) if shape.relu else (0.5, None)
    if sparsity is not None and not 0.5 <= sparsity <= 0.99:
        raise UserError(f"--sparsity is the share of zeros, from 0.5 to 0.99, not {sparsity:g}.")
    if nonzeros is not None and not 1 <= nonzeros < shape.neurons:
        raise UserError(
            f"--nonzeros must be at least 1 and under the {shape.neurons} neurons, not {nonzeros:g}."
        )
    if activation_sparsity is not None:
        if not 0 < activation_sparsity < 1:
            raise UserError(
                f"--activation-sparsity is a share between 0 and 1, not {activation_sparsity:g}."
            )
        shape = shape._replace(batch=1)
    return RandomModel(
        shape._replace(layers=layers or shape.layers), sparsity, nonzeros, activation_sparsity
    )

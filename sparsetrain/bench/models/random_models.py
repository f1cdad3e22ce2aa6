"""Llama models with random weights, which decode as fast as real sparse models of their shape."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LlamaConfig

from sparsetrain.common.errors import UserError, suggest
from sparsetrain.formats.quantized import QUANTIZED_BITS, QuantizedMatrix
from sparsetrain.inference.packing.quantized_layers import fuse_quantized_siblings
from sparsetrain.models.skeleton import build_skeleton
from sparsetrain.models.thresholds import store_thresholds
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops.thresholds import apply_threshold

# In a ReLU model, the first feature of the residual stream always has this value. A gate's first
# column then acts as a bias, which sets how many neurons fire.
_CONSTANT_FEATURE = 8.0
_CALIBRATION_TOKENS = 384
_DEFAULT_SPARSITY = 0.5
_DEFAULT_NONZEROS = 30.0
_GROUP_SIZE = 128


class LlamaShape(NamedTuple):
    """The sizes of a model, and the benchmark's defaults for it."""

    hidden: int
    neurons: int
    layers: int
    heads: int
    vocabulary: int
    tied: bool
    """Whether the LM head shares the embedding's weight."""
    batch: int
    """The default batch size."""
    relu: bool
    """Whether the default is a ReLU model, and not a pruned one."""


SHAPES = {
    "13b": LlamaShape(5120, 13824, 40, 40, 32000, tied=False, batch=16, relu=False),
    "7b": LlamaShape(4096, 11008, 32, 32, 32000, tied=False, batch=16, relu=False),
    "1.5b": LlamaShape(2048, 5632, 28, 32, 49152, tied=True, batch=1, relu=True),
    "tiny": LlamaShape(64, 256, 2, 2, 256, tied=False, batch=2, relu=False),
}


def threshold_after_prompt(x: Tensor, prompt_tokens: int, threshold: float) -> Tensor:
    """Apply a threshold to x [..., tokens, inputs] as `generate` does, so not to the prompt.

    The batch dimension is optional, because OPT's FFN gets a single sequence without one.
    """
    prompt = x[..., :prompt_tokens, :]
    continuation = apply_threshold(x[..., prompt_tokens:, :], threshold)
    return torch.cat([prompt, continuation], -2)


def _calibrate_thresholds(model: Any, ids: Tensor, sparsity: float) -> dict[str, float]:
    """Return the thresholds that zero this share of each layer's inputs, found in one pass.

    The first third of the tokens plays the prompt, to which no threshold applies.
    """
    prompt_tokens = ids.shape[1] // 3
    thresholds = {}

    def fit_and_apply(name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        magnitudes = args[0][:, prompt_tokens:].abs().flatten().sort().values
        thresholds[name] = magnitudes[int(sparsity * (len(magnitudes) - 1))].item()
        return threshold_after_prompt(args[0], prompt_tokens, thresholds[name])

    hooks = [
        layer.register_forward_pre_hook(partial(fit_and_apply, name))
        for name, layer in model.named_modules()
        if name.endswith("proj")
    ]
    model.model(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return thresholds


def _calibrate_gates(model: Any, ids: Tensor, nonzeros: float) -> None:
    """Shift each FFN's gate, in one pass, until about `nonzeros` neurons fire for a token."""

    def shift_gate(mlp: Any, args: tuple[Tensor, ...]) -> None:
        # Leave out the first tokens, which attend to few others and fire more.
        x = args[0][:, args[0].shape[1] // 3 :].flatten(0, -2).float()
        gate = mlp.gate_proj.weight
        # For each token and neuron, find the shift at which it stops firing. All neurons get the
        # same shift, so their random first weights make some fire far more often than others.
        shifts = (x @ gate.float().T / x[:, :1]).flatten().sort(descending=True).values
        gate[:, 0] -= shifts[int(len(x) * nonzeros)]

    hooks = [layer.mlp.register_forward_pre_hook(shift_gate) for layer in model.model.layers]
    model.model(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()


def check_bits(bits: int) -> None:
    """Raise `UserError` unless weights of so many bits can stay packed."""
    if bits not in QUANTIZED_BITS:
        raise UserError(f"--bits is 4 or 8, not {bits}.")


def round_to_nearest(weight: Tensor, bits: int) -> QuantizedMatrix:
    """Quantize a matrix symmetrically, in groups of up to 128 inputs.

    The scales are powers of two, so that rounding the result again changes no value.
    """
    middle = 2 ** (bits - 1)
    groups = weight.float().unflatten(1, (-1, math.gcd(weight.shape[1], _GROUP_SIZE)))
    steps = groups.abs().amax(2).clamp(min=2**-14) / (middle - 1)
    scales = steps.log2().ceil().exp2()
    codes = ((groups / scales[..., None]).round() + middle).to(torch.uint8).flatten(1)
    return QuantizedMatrix.from_codes(codes, bits, scales.to(weight.dtype), None)


def _projection_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_modules() if name.endswith("proj")]


def pack_rounded_layers(model: Any, bits: int) -> None:
    """Give a model that was built with `bits` the layers that its checkpoint would get."""
    names = _projection_names(model)
    for name in names:
        weight = round_to_nearest(model.get_submodule(name).weight, bits)
        model.set_submodule(name, PackedLinear(weight, None))
    fuse_quantized_siblings(model, names)


class RandomModel(NamedTuple):
    """The recipe for a model that is pruned, has thresholds, is quantized, or has ReLU FFNs."""

    shape: LlamaShape
    sparsity: float | None
    """The share of zero weights in a pruned model."""
    nonzeros: float | None
    """The neurons that fire for a token in each FFN of a ReLU model."""
    activation_sparsity: float | None = None
    """The share of the inputs that the thresholds zero."""
    bits: int | None = None
    """If set, the projections' weights are rounded to so many bits. They are still dense."""

    def describe(self) -> dict[str, Any]:
        """Return what a report's setup says of this model."""
        shape = f"{self.shape.layers} × {self.shape.hidden} × {self.shape.neurons}"
        forms = {"sparsity": self.sparsity, "bits": self.bits}
        return {"weights": "random", "shape": shape} | {k: v for k, v in forms.items() if v}

    def config(self, positions: int) -> LlamaConfig:
        """Return the model's config, with a context length of `positions`."""
        return LlamaConfig(
            hidden_size=self.shape.hidden,
            intermediate_size=self.shape.neurons,
            num_hidden_layers=self.shape.layers,
            num_attention_heads=self.shape.heads,
            vocab_size=self.shape.vocabulary,
            tie_word_embeddings=self.shape.tied,
            hidden_act="relu" if self.nonzeros else "silu",
            max_position_embeddings=positions,
        )

    @torch.no_grad()
    def build(self, positions: int, device: torch.device, dtype: torch.dtype) -> Any:
        """Build the model on `device`. Every call gives the same weights."""
        model = build_skeleton(self.config(positions), dtype)
        generator = torch.Generator(device).manual_seed(0)
        for name, module in model.named_modules():
            placeholder = getattr(module, "weight", None)
            if isinstance(placeholder, Tensor):
                weight = self._random_weight(name, placeholder.shape, generator)
                module.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
        if self.shape.tied:
            model.lm_head.weight = model.model.embed_tokens.weight
            # With larger logits, each token would almost surely be followed by itself.
            model.model.norm.weight.div_(self.shape.hidden)
        model.to(device)

        def random_ids(batch: int, length: int) -> Tensor:
            size = (batch, length)
            return torch.randint(self.shape.vocabulary, size, generator=generator, device=device)

        if self.nonzeros:
            ids = random_ids(8, _CALIBRATION_TOKENS)[:, :positions]
            _calibrate_gates(model, ids, self.nonzeros)
        if self.bits:
            for name in _projection_names(model):
                weight = model.get_submodule(name).weight
                weight.copy_(round_to_nearest(weight, self.bits).to_dense())
        if self.activation_sparsity:
            ids = random_ids(2, positions)
            thresholds = _calibrate_thresholds(model, ids, self.activation_sparsity)
            store_thresholds(model.config, thresholds, self.activation_sparsity)
        return model

    def _random_weight(self, name: str, size: torch.Size, generator: torch.Generator) -> Tensor:
        """Return a module's weight, scaled so that every layer matters and none swamps the rest."""
        weight = torch.randn(size, generator=generator, device=generator.device)
        if weight.dim() == 1:  # It belongs to a norm.
            return torch.ones_like(weight)
        if name.endswith("embed_tokens"):
            if self.nonzeros:
                weight[:, 0] = _CONSTANT_FEATURE
            return weight

        if self.sparsity and name.endswith("proj"):
            # Prune by magnitude, at that quantile of a standard normal's absolute value.
            cutoff = 2**0.5 * torch.erfinv(torch.tensor(self.sparsity)).item()
            weight.masked_fill_(weight.abs() < cutoff, 0)

        # Give the outputs unit variance. A ReLU model's down projection sums only what fires.
        fan_in = self.nonzeros if self.nonzeros and name.endswith("down_proj") else weight.shape[1]
        weight /= weight.std() * fan_in**0.5
        if name.endswith(("o_proj", "down_proj")):  # These write to the residual stream.
            weight /= self.shape.layers**0.5
            if self.nonzeros:
                weight[0] = 0  # The constant feature has to stay constant.
        return weight


def choose_model(
    source: str | None,
    shape_name: str | None,
    layers: int | None,
    sparsity: float | None,
    nonzeros: float | None,
    activation_sparsity: float | None,
    device: torch.device,
    bits: int | None = None,
) -> str | RandomModel:
    """Check the options of `bench decode`, and return the model's name or a random model."""
    is_pruned_or_thresholded = sparsity is not None or activation_sparsity is not None
    if source is not None:
        if is_pruned_or_thresholded or {shape_name, layers, nonzeros, bits} != {None}:
            raise UserError(
                "--shape, --layers, --nonzeros, --bits and the sparsities describe random "
                "weights, not a MODEL."
            )
        if source.lower() in SHAPES and not Path(source).exists():
            raise UserError(
                f"{source} is not a model. For random weights of that shape, pass --shape {source}."
            )
        return source

    shape_name = shape_name or ("13b" if device.type == "cuda" else "tiny")
    shape = SHAPES.get(shape_name.lower())
    if shape is None:
        raise UserError(f"There is no --shape {shape_name}. {suggest(shape_name, SHAPES)}")
    if is_pruned_or_thresholded and nonzeros is not None:
        raise UserError("Give a sparsity, or --nonzeros for a ReLU model, not both.")
    if not is_pruned_or_thresholded and nonzeros is None:
        if shape.relu:
            nonzeros = _DEFAULT_NONZEROS
        elif bits is None:
            sparsity = _DEFAULT_SPARSITY
    if bits is not None:
        check_bits(bits)
        if sparsity is not None:
            raise UserError("Give --bits or --sparsity, not both: zero codes are not skipped.")
        shape = shape._replace(batch=1)

    if sparsity is not None and not 0.5 <= sparsity <= 0.99:
        raise UserError(f"--sparsity is the share of zeros, from 0.5 to 0.99, not {sparsity:g}.")
    if nonzeros is not None and not 1 <= nonzeros < shape.neurons:
        raise UserError(
            f"--nonzeros must be at least 1 and under the {shape.neurons} neurons, "
            f"not {nonzeros:g}."
        )
    if activation_sparsity is not None:
        if not 0 < activation_sparsity < 1:
            raise UserError(
                f"--activation-sparsity is a share between 0 and 1, not {activation_sparsity:g}."
            )
        shape = shape._replace(batch=1)  # Thresholds gain the most at batch 1.
    shape = shape._replace(layers=layers or shape.layers)
    return RandomModel(shape, sparsity, nonzeros, activation_sparsity, bits)

"""What the compression tests share: tiny model folders, references, and functions for ranks."""

from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from models.tiny import VOCAB_SIZE, tiny_model, tiny_tokenizer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from sparsetrain import UserError, compress
from sparsetrain.compress.shards import ShardWriter
from sparsetrain.models.thresholds import read_thresholds

TEXT = Path(__file__).with_name("stored") / "squares.txt"
_FAMILY_CONFIGS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    # This gives the two blocks different attention masks.
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
}


def save_tiny_model(folder, family="llama", activation="silu", dtype=torch.float32, **changes):
    """Save a tiny model in several shards, with a tokenizer, and return it in eval mode."""
    config = _FAMILY_CONFIGS.get(family, {}) | changes
    model = tiny_model(family, activation, **config).to(dtype).eval()
    model.save_pretrained(folder, max_shard_size="20KB")
    tiny_tokenizer().save_pretrained(folder)
    return model


def load_with_transformers(folder):
    """Load a folder with stock transformers, which must miss no tensor and leave none unused."""
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    model(input_ids=token_ids(1))  # Packed weights are unpacked in the first forward pass.
    return model


def read_tensors(folder):
    """Return the tensors of all safetensors files in `folder`, by name."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors


def have_same_tensors(folder, other_folder):
    tensors = read_tensors(folder)
    others = read_tensors(other_folder)
    if tensors.keys() != others.keys():
        return False
    return all(torch.equal(tensors[name], others[name]) for name in tensors)


def random_layer(outputs, inputs, tokens=1000, device="cpu"):
    """Return a random weight, and the Hessian of inputs that are correlated and vary in size."""
    x = torch.randn(tokens, inputs)
    mixing = torch.eye(inputs) + torch.randn(inputs, inputs) / inputs**0.5
    hessian = compress.Hessian.zeros(inputs, device)
    hessian.add((x @ mixing * torch.randn(inputs).exp()).to(device))
    return torch.randn(outputs, inputs).to(device), hessian


def token_ids(sequences=8, length=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCAB_SIZE, (sequences, length), generator=generator)


@torch.no_grad()
def reference_hessians(model, ids):
    """Return each linear module's XᵀX in fp64, from hooks and one pass through the whole model."""
    hessians = {}
    hooks = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and name != "lm_head":

            def accumulate(module, args, name=name):
                x = args[0].flatten(0, -2).double()
                hessians[name] = hessians.get(name, 0) + x.T @ x

            hooks.append(module.register_forward_pre_hook(accumulate))
    model(input_ids=ids.to(model.device))
    for hook in hooks:
        hook.remove()
    return hessians


def relative_distance(actual, expected):
    return ((actual.cpu() - expected.cpu()).norm() / expected.norm().cpu()).item()


@torch.no_grad()
def perplexity(model, ids):
    return model(input_ids=ids, labels=ids).loss.exp().item()


class ReferenceThresholds:
    """Applies activation thresholds to a stock model by permanent hooks, and counts the zeros.

    It compares in fp64. Without `thresholds`, it takes those in the model's config.
    """

    def __init__(self, model, thresholds=None):
        self.zeros = Counter()
        self.inputs = Counter()
        self.outputs = {}
        if thresholds is None:
            thresholds = read_thresholds(model.config)
        for name, threshold in thresholds.items():

            def apply_threshold(layer, args, name=name, threshold=threshold):
                is_small = args[0].double().abs() <= threshold
                self.zeros[name] += int(is_small.sum())
                self.inputs[name] += is_small.numel()
                self.outputs[name] = layer.weight.numel() // is_small.shape[-1]
                return torch.where(is_small, 0, args[0])

            model.get_submodule(name).register_forward_pre_hook(apply_threshold)

    def by_layer(self):
        """Return the fraction of zeros in each layer's input."""
        return {name: self.zeros[name] / count for name, count in self.inputs.items()}

    def sparsity(self):
        """Return the fraction of the thresholded layers' weights that met a zero."""
        skipped = sum(count * self.outputs[name] for name, count in self.zeros.items())
        total = sum(count * self.outputs[name] for name, count in self.inputs.items())
        return skipped / total


# Each process of the `pair` fixture imports these functions, and calls one.


def hessians_on_ranks(*arguments, ranks):
    return compress.compute_hessians(*arguments, device="cpu") is not None


def quantize_on_ranks(*arguments, ranks, **keywords):
    return compress.quantize(*arguments, device="cpu", **keywords)


def quantize_onto_a_full_disk(*arguments, ranks, **keywords):
    """Return the message with which `quantize` fails on this rank."""
    with (
        mock.patch.object(ShardWriter, "write", side_effect=UserError("No space left")),
        pytest.raises(UserError) as failure,
    ):
        compress.quantize(*arguments, device="cpu", **keywords)
    return str(failure.value)


def prune_on_ranks(*arguments, ranks, **keywords):
    return compress.prune(*arguments, device="cpu", **keywords)


def thresholds_on_ranks(*arguments, ranks, **keywords):
    return compress.calibrate_thresholds(*arguments, device="cpu", **keywords)

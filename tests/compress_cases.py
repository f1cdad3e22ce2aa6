"""Tiny model folders for the compression tests, references by plain hooks, and what each rank runs."""

from pathlib import Path

import torch
from models.tiny import VOCABULARY, tiny_model, tiny_tokenizer
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from sparsetrain import compress

TEXT = Path(__file__).with_name("stored") / "squares.txt"
_CHANGES = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 3,
        "max_window_layers": 1,
    },  # masks differ by block
}


def saved(folder, family="llama", activation="silu", dtype=torch.float32, **changes):
    """Returns the model, in eval mode."""
    model = tiny_model(family, activation, **_CHANGES.get(family, {}) | changes).to(dtype).eval()
    model.save_pretrained(folder, max_shard_size="20KB")
    tiny_tokenizer().save_pretrained(folder)
    return model


def tensors(folder):
    return {
        name: tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def same_tensors(*folders):
    one, other = map(tensors, folders)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def problem(outputs, inputs, tokens=1000, device="cpu"):
    """Inputs that are correlated, and of many sizes."""
    x = torch.randn(tokens, inputs) @ (
        torch.eye(inputs) + torch.randn(inputs, inputs) / inputs**0.5
    )
    hessian = compress.Hessian.zeros(inputs, device)
    hessian.add((x * torch.randn(inputs).exp()).to(device))
    return torch.randn(outputs, inputs).to(device), hessian


def token_ids(sequences=8, length=16, seed=0):
    return torch.randint(
        1, VOCABULARY, (sequences, length), generator=torch.Generator().manual_seed(seed)
    )


@torch.no_grad()
def hooked_hessians(model, ids):
    """In fp64, from one pass through the whole model."""
    found, hooks = {}, []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and name != "lm_head":

            def add(module, args, name=name):
                x = args[0].flatten(0, -2).double()
                found[name] = found.get(name, 0) + x.T @ x

            hooks.append(module.register_forward_pre_hook(add))
    model(input_ids=ids.to(model.device))
    for hook in hooks:
        hook.remove()
    return found


def distance(found, wanted):
    return ((found.cpu() - wanted.cpu()).norm() / wanted.norm().cpu()).item()


@torch.no_grad()
def perplexity(model, ids):
    return model(input_ids=ids, labels=ids).loss.exp().item()


def hessians_on_ranks(*arguments, ranks):
    return compress.compute_hessians(*arguments, device="cpu") is not None


def quantize_on_ranks(*arguments, ranks, **keywords):
    return compress.quantize(*arguments, device="cpu", **keywords)


def prune_on_ranks(*arguments, ranks, **keywords):
    return compress.prune(*arguments, device="cpu", **keywords)

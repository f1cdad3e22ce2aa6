"""Tiny pruned models, and what stock `transformers` makes of them."""

from functools import partial

import torch
from models.tiny import tiny_model

from sparsetrain.models.thresholds import read_thresholds, store_thresholds

PROMPTS = ["The quick brown fox", "In 2024 it's 1234 cafés, don't stop", "dog"]


def pruned_model(family="llama", activation="silu", sparsity=0.5, spare=(), **changes):
    """By magnitude, in every matrix of the blocks whose name holds nothing in `spare`."""
    model = tiny_model(family, activation, **{"max_position_embeddings": 64} | changes).eval()
    for name, weight in model.named_parameters():
        in_block = any(part.isdigit() for part in name.split("."))
        if sparsity and in_block and weight.dim() > 1 and not any(word in name for word in spare):
            weight.data[weight.abs() <= weight.abs().quantile(sparsity)] = 0
    return model


def stock_tokens(model, tokenizer, prompts, count, **options):
    """Each prompt by itself, so without padding."""
    rows = [
        torch.tensor([tokenizer(prompt)["input_ids"]], device=model.device) for prompt in prompts
    ]
    return [
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)[
            0, ids.shape[1] :
        ].tolist()
        for ids in rows
    ]


def forced_logits(decoder, ids, mask, prompt):
    """[batch, steps, vocabulary]: after the first `prompt` of `ids`, and after each of the others."""
    logits = [decoder.prefill(ids[:, :prompt], mask[:, :prompt])]
    return torch.stack(logits + [decoder.step(tokens) for tokens in ids[:, prompt:].T], 1)


@torch.no_grad()
def plain_logits(model, ids, mask, prompt):
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(
        input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False
    ).logits[:, prompt - 1 :]


def attention_case(batch, heads, shared, length, width, dtype, device):
    """Query, keys, values and a mask with padding, a hole and an empty tail. Returns the exact result too."""
    query = torch.randn(batch, heads, 1, width, device=device).to(dtype)
    keys, values = torch.randn(2, batch, shared, length, width, device=device).to(dtype)
    mask = torch.zeros(batch, 1, 1, length, dtype=torch.bool, device=device)
    for row in range(batch):
        mask[row, ..., row * 3 : length * 2 // 3 - row] = True
    mask[..., length // 2] = False
    wide = (tensor.double() for tensor in (query, keys, values))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *wide, mask, scale=0.3, enable_gqa=True
    )
    return (query, keys, values, mask), exact.transpose(1, 2)


def with_thresholds(model):
    """Each block has its own. Layers that read a norm's output share one."""
    sizes = {"o_proj": 0.1, "down_proj": 0.03, "c_proj": 0.1}
    names = [
        name for name, _ in model.named_modules() if name.endswith(("_proj", "c_attn", "c_fc"))
    ]
    found = {
        name: sizes.get(name.rpartition(".")[2], 0.5) * (1.2 if ".1." in name else 1)
        for name in names
    }
    store_thresholds(model.config, found, 0.5)
    return model


def thresholded_logits(model, ids, mask, prompt):
    """`plain_logits` with small inputs zeroed after the prompt, and the share of the weights that met a zero there."""
    counts = torch.zeros(2)

    def cut(threshold, layer, args):
        x = args[0].clone()
        new = x[:, prompt:].masked_fill_(x[:, prompt:].abs().double() <= threshold, 0)
        counts.add_(
            torch.tensor([int((new == 0).sum()), new.numel()])
            * (layer.weight.numel() // x.shape[-1])
        )
        return x

    thresholds = read_thresholds(model.config).items()
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(partial(cut, size))
        for name, size in thresholds
    ]
    logits = plain_logits(model, ids, mask, prompt)
    for hook in hooks:
        hook.remove()
    return logits, (counts[0] / counts[1]).item()

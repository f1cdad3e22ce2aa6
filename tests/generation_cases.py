"""Tiny pruned models for the decoding tests, and reference results from stock `transformers`."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from models.tiny import padded_batch, tiny_model, tiny_tokenizer

from sparsetrain.models.thresholds import read_thresholds, store_thresholds

PROMPTS = ["The quick brown fox", "In 2024 it's 1234 cafés, don't stop", "dog"]


def pruned_model(family="llama", activation="silu", sparsity=0.5, spare=(), **changes):
    """Return a tiny model whose decoder layers are pruned by magnitude.

    A matrix stays dense if its name contains one of the strings in `spare`.
    """
    changes.setdefault("max_position_embeddings", 64)
    model = tiny_model(family, activation, **changes).eval()
    for name, weight in model.named_parameters():
        in_decoder_layer = any(part.isdigit() for part in name.split("."))
        is_spared = any(word in name for word in spare)
        if sparsity and in_decoder_layer and weight.dim() > 1 and not is_spared:
            weight.data[weight.abs() <= weight.abs().quantile(sparsity)] = 0
    return model


def with_thresholds(model):
    """Give each linear layer a threshold. Siblings share one, and the decoder layers differ."""
    by_layer_kind = {"o_proj": 0.1, "down_proj": 0.03, "c_proj": 0.1}
    thresholds = {}
    for name, _ in model.named_modules():
        if name.endswith(("_proj", "c_attn", "c_fc")):
            scale = 1.2 if ".1." in name else 1
            thresholds[name] = by_layer_kind.get(name.rpartition(".")[2], 0.5) * scale
    store_thresholds(model.config, thresholds, 0.5)
    return model


def stock_tokens(model, tokenizer, prompts, new_tokens, **options):
    """Return what `model.generate` makes of each prompt by itself, so without any padding."""
    continuations = []
    for prompt in prompts:
        ids = torch.tensor([tokenizer(prompt)["input_ids"]], device=model.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options
        )
        continuations.append(output[0, ids.shape[1] :].tolist())
    return continuations


class ForcedText(NamedTuple):
    """A left-padded batch. The prefill reads its start, and each decode step one more token."""

    ids: torch.Tensor
    mask: torch.Tensor
    prompt_length: int


def random_text(lengths, prompt_length, device="cpu"):
    batch = padded_batch(lengths, left=True)
    ids = batch["input_ids"].to(device)
    return ForcedText(ids, batch["attention_mask"].to(device), prompt_length)


def decoded_logits(decoder, text):
    """Return the logits [batch, steps, vocabulary] of the prefill and of each decode step."""
    ids, mask, prompt_length = text
    logits = [decoder.prefill(ids[:, :prompt_length], mask[:, :prompt_length])]
    logits += [decoder.step(tokens) for tokens in ids[:, prompt_length:].T]
    return torch.stack(logits, 1)


@torch.no_grad()
def reference_logits(model, text):
    """Return what `decoded_logits` should, from one stock forward pass without a KV cache."""
    ids, mask, prompt_length = text
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False)
    return output.logits[:, prompt_length - 1 :]


def thresholded_logits(model, text):
    """Return `reference_logits` with thresholds after the prompt, and the sparsity they reach."""
    counts = torch.zeros(2)  # The weights that met a zero, and all weights.

    def mask_input(threshold, layer, args):
        x = args[0].clone()
        new_inputs = x[:, text.prompt_length :]
        new_inputs.masked_fill_(new_inputs.abs().double() <= threshold, 0)
        outputs = layer.weight.numel() // x.shape[-1]
        counts.add_(torch.tensor([int((new_inputs == 0).sum()), new_inputs.numel()]) * outputs)
        return x

    hooks = [
        model.get_submodule(name).register_forward_pre_hook(partial(mask_input, threshold))
        for name, threshold in read_thresholds(model.config).items()
    ]
    logits = reference_logits(model, text)
    for hook in hooks:
        hook.remove()
    return logits, (counts[0] / counts[1]).item()


def attention_case(batch, heads, kv_heads, length, head_dim, dtype, device):
    """Return (query, keys, values, mask) for one decode step, and its fp64 result at scale 0.3.

    The mask has padding, a hole and an empty tail.
    """
    query = torch.randn(batch, heads, 1, head_dim, device=device).to(dtype)
    keys, values = torch.randn(2, batch, kv_heads, length, head_dim, device=device).to(dtype)
    mask = torch.zeros(batch, 1, 1, length, dtype=torch.bool, device=device)
    for row in range(batch):
        mask[row, ..., row * 3 : length * 2 // 3 - row] = True
    mask[..., length // 2] = False
    exact = F.scaled_dot_product_attention(
        query.double(), keys.double(), values.double(), mask, scale=0.3, enable_gqa=True
    )
    return (query, keys, values, mask), exact.transpose(1, 2)


CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('No tools here') }}{% endif %}"
    "{{ message.role[0] }}:{{ message.content }}<|endoftext|>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def chat_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def stock_answer(model, tokenizer, messages, new_tokens):
    """Return the text with which stock `transformers` answers a chat, greedily."""
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=new_tokens)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

"""Tiny Hugging Face models, padded batches, a tokenizer, and the L1 term by the book."""

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY, END = 320, "<|endoftext|>"
TEXT = (
    "In 2024 it's 1234 cafés, 123456 and 2024; don't stop.\n\nThe quick brown fox jumps over the lazy dog. "
    * 3
)


def tiny_config(family="llama", activation="relu", **changes):
    values = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    values |= {
        "max_position_embeddings": 32,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    if family == "opt":
        values |= {"ffn_dim": 40, "activation_function": activation, "dropout": 0.0}
    elif family != "gpt2":
        values |= {
            "intermediate_size": 40,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "hidden_act": activation,
        }
    return AutoConfig.for_model(family, **values | changes)


def tiny_model(family="llama", activation="relu", **changes):
    """With weights and biases large enough for every block to matter."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, activation, **changes))
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def tiny_tokenizer():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], VOCABULARY, special_tokens=[END], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END, eos_token=END)


def padded(lengths=(9, 3, 6, 2), left=False):
    ids = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def run_stock(model, batch):
    """Return an unpatched model's output, and its mean l1 and non-zeros by block over the tokens that are real."""
    real, hidden = batch["attention_mask"].flatten().bool(), []
    downs = [
        module for name, module in model.named_modules() if name.endswith(("down_proj", "fc2"))
    ]
    hooks = [
        down.register_forward_pre_hook(lambda _, x: hidden.append(x[0].flatten(0, -2)[real]))
        for down in downs
    ]
    output = model(**batch)
    for hook in hooks:
        hook.remove()
    l1 = torch.stack([values.abs().sum(1).mean() for values in hidden]).mean()
    return output, l1, torch.stack([(values != 0).sum(1).float().mean() for values in hidden])


def checkpoint_layers(model, reentrant):
    enable = (
        getattr(model, "activation_checkpointing_enable", None)
        or model.gradient_checkpointing_enable
    )
    enable({"use_reentrant": reentrant})

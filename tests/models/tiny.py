"""Tiny Hugging Face models, a tokenizer, padded batches, and a reference for the L1 term."""

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 320
EOS_TOKEN = "<|endoftext|>"
TEXT = 3 * (
    "In 2024 it's 1234 cafés, 123456 and 2024; don't stop.\n\n"
    "The quick brown fox jumps over the lazy dog. "
)


def tiny_config(family="llama", activation="relu", **changes):
    """Return the config of a model with 2 layers, a hidden size of 16 and 40 neurons."""
    values = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 32,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    if family == "opt":
        values |= {"ffn_dim": 40, "activation_function": activation, "dropout": 0.0}
    elif family == "gpt2":
        values |= {"n_inner": 40, "activation_function": activation}
        values |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        values |= {
            "intermediate_size": 40,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "hidden_activation"
            if family in ("gemma2", "gemma3_text")
            else "hidden_act": activation,
        }
    return AutoConfig.for_model(family, **values | changes)


def tiny_model(family="llama", activation="relu", **changes):
    """Return a seeded model whose weights and biases are large enough for every layer to matter."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, activation, **changes))
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def tiny_tokenizer():
    """Return a byte-level BPE tokenizer trained on `TEXT`."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], VOCAB_SIZE, special_tokens=[EOS_TOKEN], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=EOS_TOKEN, eos_token=EOS_TOKEN
    )


def padded_batch(lengths=(9, 3, 6, 2), left=False):
    """Return a batch of random sequences of these lengths, padded on the right or on the left."""
    ids = torch.randint(1, VOCAB_SIZE, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    if left:
        mask = mask.flip(1)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def run_stock(model, batch):
    """Run an unpatched model, and measure its FFNs' hidden activations on the unpadded tokens.

    Returns the model's output, the L1 term, and each FFN's mean non-zeros per token.
    """
    is_unpadded = batch["attention_mask"].flatten().bool()
    activations = []  # [tokens, neurons] for each FFN

    def record(down, args):
        activations.append(args[0].flatten(0, -2)[is_unpadded])

    hooks = [
        module.register_forward_pre_hook(record)
        for name, module in model.named_modules()
        if name.endswith(("down_proj", "fc2", "mlp.c_proj"))
    ]
    output = model(**batch)
    for hook in hooks:
        hook.remove()
    l1 = torch.stack([hidden.abs().sum(1).mean() for hidden in activations]).mean()
    nonzeros = torch.stack([(hidden != 0).sum(1).float().mean() for hidden in activations])
    return output, l1, nonzeros


def enable_checkpointing(model, reentrant):
    """Turn on activation checkpointing, whose method has two names in `transformers`' versions."""
    enable = (
        getattr(model, "activation_checkpointing_enable", None)
        or model.gradient_checkpointing_enable
    )
    enable({"use_reentrant": reentrant})

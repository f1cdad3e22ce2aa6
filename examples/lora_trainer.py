"""Fine-tune a pretrained model toward sparse ReLU FFNs, with LoRA in `transformers.Trainer`.

    pip install peft accelerate
    python examples/lora_trainer.py --model HuggingFaceTB/SmolLM2-135M --text book.txt

This shows the wiring. A SiLU model needs far more training than this to recover from the change.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments

from sparsetrain.models import SparsityCallback, load_model, patch
from sparsetrain.nn import SparsitySettings


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a model toward sparse FFNs with LoRA.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, default=argparse.__file__)
    parser.add_argument("--out", type=Path, default="runs/lora")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--target", type=float, default=100, help="non-zeros per token")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(args.text.read_text(), verbose=False)["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, args.seq_len, args.seq_len)]

    # Patch before or after adding LoRA. With dropout, LoRA would keep the FFNs on the dense path.
    model = load_model(args.model, dtype=torch.float32)
    patch(model, to_relu=True)
    lora = LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.0, task_type="CAUSAL_LM")
    adapted = get_peft_model(model, lora)

    arguments = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        bf16=torch.cuda.is_available(),
        logging_steps=max(args.steps // 10, 1),
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(adapted, arguments, train_dataset=rows)
    SparsityCallback(trainer, SparsitySettings(target=args.target, relu_steps=args.steps // 4))
    trainer.train()

    # An adapter alone would load onto the SiLU model. The merged model's config says ReLU.
    adapted.merge_and_unload().save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")


if __name__ == "__main__":
    main()

# A model of Llama 3 8B's shape, trained on about 20 tokens per parameter. It needs several GPUs:
# give it train.devices, and text with data.path. --dry-run says how much memory each GPU needs.
extends: 0.5b
run:
  dir: runs/8b
model:
  hidden_size: 4096
  intermediate_size: 14336
  layers: 32
  heads: 32
  kv_heads: 8
  tie_embeddings: false
  rope_theta: 500000
data:
  # Llama 3's own tokenizer needs a login, so the default is SmolLM2's smaller one.
  # With data.tokenizer=null, one of Llama 3's size is trained on the text.
  vocab_size: 128256
train:
  steps: 150000
  micro_batch_size: 4
  strategy: zero3
optim:
  lr: 3e-4
  warmup_steps: 2000

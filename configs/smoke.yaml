# A tiny run that checks an installation. It takes seconds on a CPU and needs no network.
# It logs every step and saves often.
run:
  dir: runs/smoke
  log_every: 1
  save_every: 5
model:
  hidden_size: 64
  intermediate_size: 256
  layers: 2
  heads: 2
data:
  path: python-stdlib
  max_tokens: 100000
  vocab_size: 512
  seq_len: 64
train:
  steps: 20
  batch_size: 8
  validate_every: 10
  validation_sequences: 16
optim:
  lr: 3e-3
  warmup_steps: 4
sparsity:
  target: 16
  dead_after_tokens: 5000
wandb:
  mode: offline

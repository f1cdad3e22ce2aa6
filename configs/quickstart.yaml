# A small model that trains on Python's standard library, in a few minutes on two CPU cores.
run:
  dir: runs/quickstart
  log_every: 10
  save_every: 200
model:
  hidden_size: 128
  intermediate_size: 1024
  layers: 3
  heads: 4
data:
  path: python-stdlib
  vocab_size: 2048
  seq_len: 128
train:
  steps: 800
  batch_size: 8
  validate_every: 200
  validation_sequences: 64
  compile: false
optim:
  lr: 3e-3
  warmup_steps: 40
sparsity:
  target: 20
  dead_after_tokens: 100000

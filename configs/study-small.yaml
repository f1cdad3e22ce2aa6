# The small and long setting of `sparsetrain bench quality`: 28M parameters, and 250M tokens.
# It shows what sparsity costs in loss. Its FFN is too small to be faster on the sparse path.
# Give it text with data.path.
run:
  dir: runs/study-small
  log_every: 20
  save_every: 2000
  keep_checkpoints: 1
model:
  hidden_size: 512
  intermediate_size: 1408
  layers: 6
  heads: 8
  tie_embeddings: false
data:
  vocab_size: 8192
  seq_len: 512
train:
  steps: 6104
  batch_size: 80
  validate_every: 250
  validation_sequences: 320
optim:
  name: normuon
  lr: 4e-3
  schedule: wsd
  warmup_steps: 100
  decay_fraction: 0.4
  final_lr_fraction: 0
sparsity:
  target: 7
  per_layer: true
  revive: true
wandb:
  mode: disabled

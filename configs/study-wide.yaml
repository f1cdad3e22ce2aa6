# The wide and short setting of `sparsetrain bench quality`: 240M parameters, and 100M tokens.
# It shows the time to a loss. Its FFN is study-small's at four times the size.
# Give it text with data.path.
extends: study-small
run:
  dir: runs/study-wide
model:
  hidden_size: 2048
  intermediate_size: 5632
  layers: 4
  heads: 32
  qk_norm: true
data:
  seq_len: 2048
train:
  steps: 2441
  batch_size: 20
  validation_sequences: 80
sparsity:
  target: 28

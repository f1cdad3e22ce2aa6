run:
  dir: checkpoint-shard-2-shampoo-1
  seed: 0
  log_every: 1
  save_every: 2
  keep_checkpoints: 2
model:
  ffn: sparse
  gated: true
  config: null
  pretrained: null
  hidden_size: 4
  intermediate_size: 24
  layers: 1
  heads: 1
  kv_heads: null
  tie_embeddings: true
  rope_theta: 100000.0
data:
  path: squares.txt
  weights: null
  text_field: text
  tokenizer: null
  vocab_size: 257
  seq_len: 8
  validation_fraction: 0.01
  max_tokens: 100000
  cache_dir: null
train:
  steps: 4
  batch_size: 8
  micro_batch_size: null
  clip: 1.0
  accelerator: cpu
  strategy: ddp
  devices: 2
  nodes: null
  offload: false
  deepspeed: null
  precision: auto
  compile: null
  activation_checkpointing: false
  validate_every: 10
  validation_sequences: 16
optim:
  name: shampoo
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  schedule: cosine
  warmup_steps: 4
  decay_fraction: 0.2
  final_lr_fraction: 0.1
  block_size: 12
  root_every: 4
  damping: 0.01
sparsity:
  target: 16.0
  coefficient: null
  start_step: 0
  warmup_steps: 0
  relu_steps: null
  path: auto
  dead_after_tokens: 5000
  revive: false
  revive_strength: 0.1
  revive_every: 1
wandb:
  mode: disabled
  project: sparsetrain
  entity: null
  name: null
  tags: []

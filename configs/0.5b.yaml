# The 0.5B model of the TwELL paper (arXiv 2603.23198), trained on about 20 tokens per parameter.
# Give it text with data.path.
run:
  dir: runs/0.5b
model:
  hidden_size: 2048
  intermediate_size: 5632
  layers: 8
  heads: 32
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
train:
  steps: 10000
  batch_size: 512 # sequences per optimizer step, over all ranks
  micro_batch_size: 8
optim:
  lr: 1e-3
  warmup_steps: 600
sparsity:
  target: 30 # non-zeros per token in an FFN, averaged over the layers
  revive: null # revive dead neurons in a new run from scratch, but not in a pretrained model

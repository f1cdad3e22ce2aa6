# The 2B model of the TwELL paper: the 0.5b preset with more layers and more steps.
# Give it text with data.path.
extends: 0.5b
run:
  dir: runs/2b
model:
  layers: 38
train:
  steps: 40000
  # By estimate, eight sequences would not fit in 80 GB while the FFNs are still dense.
  micro_batch_size: 4

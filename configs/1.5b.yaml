# The 1.5B model of the TwELL paper: the 0.5b preset with more layers and more steps.
# Give it text with data.path.
extends: 0.5b
run:
  dir: runs/1.5b
model:
  layers: 28
train:
  steps: 30000

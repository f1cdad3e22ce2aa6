# The 1B model of the TwELL paper: the 0.5b preset with more layers and more steps.
# Give it text with data.path.
extends: 0.5b
run:
  dir: runs/1b
model:
  layers: 18
train:
  steps: 20000

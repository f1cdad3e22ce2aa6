# The quickstart preset with the recommended recipe.
extends: quickstart
run:
  dir: runs/quickstart-normuon
model:
  qk_norm: true
optim:
  name: normuon
  schedule: wsd
  decay_fraction: 0.4
  final_lr_fraction: 0
sparsity:
  per_layer: true
  revive: null # revive dead neurons in a new run from scratch, but not in a pretrained model

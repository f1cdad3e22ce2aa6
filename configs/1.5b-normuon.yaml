# The 1.5b preset with the recommended recipe. Give it text with data.path.
extends: 1.5b
run:
  dir: runs/1.5b-normuon
model:
  qk_norm: true
optim:
  name: normuon
  schedule: wsd
  decay_fraction: 0.4
  final_lr_fraction: 0
sparsity:
  per_layer: true

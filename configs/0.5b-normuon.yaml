# The 0.5b preset with the recommended recipe. Give it text with data.path.
extends: 0.5b
run:
  dir: runs/0.5b-normuon
model:
  qk_norm: true
optim:
  name: normuon
  schedule: wsd
  decay_fraction: 0.4
  final_lr_fraction: 0
sparsity:
  per_layer: true

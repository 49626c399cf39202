# @package _global_
# For a few thousand images and no GPU.
# torchrun --nproc-per-node=2 train.py experiment=small data.root=PATH
defaults:
  - override /data: own
  - override /augmentation: jitter
  - override /backbone: shallow
  - override /optimizer: muon

name: small
# Stronger affine jitter scored lower on held-out people.
augmentation: {affine_degrees: 5.0, affine_scale: 0.05, affine_shift: 0.03, grey: 0.2, erase: 0.5}
head: {scale: 20.0}
optimizer: {lr: 0.1, weight_decay: 2.0e-3}
train: {epochs: 80}
eval: {every_steps: 1000}
checkpoint: {every_steps: 500}

# @package _global_
# For a few thousand images and no GPU: quicker than experiment=small, and less accurate.
# torchrun --nproc-per-node=2 train.py experiment=small_sgd data.root=PATH
defaults:
  - override /data: own
  - override /augmentation: jitter

name: small_sgd
# Stronger affine jitter scored lower on held-out people.
augmentation: {affine_degrees: 5.0, affine_scale: 0.05, affine_shift: 0.03, grey: 0.2}
optimizer: {lr: 0.1, weight_decay: 2.0e-3}
train: {epochs: 80}
eval: {every_steps: 1000}
checkpoint: {every_steps: 500}

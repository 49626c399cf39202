# @package _global_
# For a few thousand images and no GPU.
# torchrun --nproc-per-node=2 train.py experiment=small data.root=PATH
defaults:
  - override /data: own
  - override /augmentation: jitter

name: small

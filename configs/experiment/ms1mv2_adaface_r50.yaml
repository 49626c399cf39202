# @package _global_
# AdaFace's recipe for MS1MV2 (Kim, Jain and Liu, 2022), with its network, batch and dropout.
# torchrun --nproc-per-node=8 train.py experiment=ms1mv2_adaface_r50 data.root=PATH
defaults:
  - override /data: own
  - override /augmentation: adaface
  - override /backbone: ir
  - override /margin: adaface
  - override /schedule: step

name: ms1mv2_adaface_r50
backbone: {dropout: 0.4}
optimizer: {lr: 0.1, weight_decay: 5.0e-4, decay_vectors: false}
schedule: {milestones: [12, 20, 24], gamma: 0.1, warmup_epochs: 0}
train: {batch_size: 512, epochs: 26, clip_norm: null}

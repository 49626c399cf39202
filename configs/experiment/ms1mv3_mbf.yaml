# @package _global_
# arcface_torch's recipe for MS1MV3 with MobileFaceNet.
# torchrun --nproc-per-node=8 train.py experiment=ms1mv3_mbf data.root=PATH
defaults:
  - override /data: own
  - override /backbone: mobilefacenet
  - override /margin: arcface

name: ms1mv3_mbf
margin: {m: 0.5}
head: {sample_rate: 1.0}
optimizer: {lr: 0.1, weight_decay: 1.0e-4}
schedule: {power: 1.0, warmup_epochs: 0}
train: {batch_size: 1024, epochs: 40}

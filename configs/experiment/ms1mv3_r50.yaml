# @package _global_
# arcface_torch's recipe for MS1MV3 with IResNet-50.
# torchrun --nproc-per-node=8 train.py experiment=ms1mv3_r50 data.root=PATH
defaults:
  - override /data: own
  - override /backbone: iresnet50
  - override /margin: arcface

name: ms1mv3_r50
margin: {m: 0.5}
head: {sample_rate: 1.0}
optimizer: {lr: 0.1, weight_decay: 5.0e-4}
schedule: {power: 1.0, warmup_epochs: 0}
train: {batch_size: 1024, epochs: 20}

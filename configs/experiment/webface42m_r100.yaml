# @package _global_
# arcface_torch's recipe for WebFace42M with IResNet-100.
# torchrun --nproc-per-node=8 train.py experiment=webface42m_r100 data.root=PATH
defaults:
  - override /data: own
  - override /backbone: iresnet100
  - override /margin: cosface

name: webface42m_r100
margin: {m: 0.4}
head: {sample_rate: 0.2}
optimizer: {lr: 0.1, weight_decay: 5.0e-4}
schedule: {power: 1.0, warmup_epochs: 0}
train: {batch_size: 1024, epochs: 20}

# @package _global_
# arcface_torch's recipe for WebFace42M with ViT-B.
# torchrun --nproc-per-node=8 train.py experiment=webface42m_vit_b data.root=PATH
defaults:
  - override /data: own
  - override /backbone: vit_b
  - override /margin: cosface
  - override /optimizer: adamw

name: webface42m_vit_b
margin: {m: 0.4}
head: {sample_rate: 0.3}
optimizer: {lr: 1.0e-3, weight_decay: 0.1}
schedule: {power: 1.0, warmup_epochs: 4}
# 256 images a micro-batch on each of 8 GPUs. With more GPUs, lower accumulate.
train: {batch_size: 24576, accumulate: 12, epochs: 40}

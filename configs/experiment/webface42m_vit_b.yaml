# @package _global_
# arcface_torch's recipe for WebFace42M with ViT-B, clipped as its 8-GPU config is.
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
train:
  batch_size: 24576
  # 256 images a micro-batch on each of 8 GPUs. With more GPUs, lower it.
  accumulate: 12
  epochs: 40
  # It clips the sum of 12 micro-batches' gradients at 5. We clip their mean, so at 5 / 12.
  clip_norm: 0.4166667

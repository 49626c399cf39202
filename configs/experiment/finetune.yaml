# @package _global_
# Adapts a trained model to your faces. A frozen copy of it keeps it from forgetting.
# torchrun --nproc-per-node=2 train.py experiment=finetune init_from=MODEL data.root=PATH teacher.data=PATH
defaults:
  - override /data: own
  - override /optimizer: adamw

name: finetune
teacher: {model: "${init_from}", weight: 100.0, batch_size: 16}
head: {scale: 32.0, init: mean_embedding}
optimizer: {lr: 3.0e-4, weight_decay: 0.01}
train: {batch_size: 48, epochs: 3, frozen: [batchnorm]}
eval: {every_steps: 500}
checkpoint: {every_steps: 250}

# @package _global_
# Adapts a trained model to your faces. A frozen copy of it keeps it from forgetting.
# torchrun --nproc-per-node=2 train.py experiment=finetune init_from=MODEL data.root=PATH teacher.data=PATH
defaults:
  - override /data: own
  - override /optimizer: adamw

name: finetune
teacher: {model: "${init_from}", weight: 15.0, batch_size: 16, sees_originals: true}
head: {scale: 32.0, init: mean_embedding, pair_weight: 10.0}
augmentation: {affine: 0.8, affine_degrees: 5.0, affine_scale: 0.05, affine_shift: 0.02}
optimizer: {lr: 1.0e-4, weight_decay: 0.01}
schedule: {min_warmup_steps: 100}
train: {batch_size: 48, epochs: 4, frozen: [batchnorm]}
eval: {every_steps: 500, all_pairs: true}
checkpoint: {every_steps: 250}

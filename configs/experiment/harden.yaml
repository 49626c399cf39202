# @package _global_
# Teaches a model to give its own embedding of a face that is masked, covered, small or blurred.
# torchrun --nproc-per-node=2 train.py experiment=harden init_from=MODEL data.root=PATH
defaults:
  - override /data: own
  - override /optimizer: adamw

name: harden
# Blends and a low rate lessen the cost on other hard faces, such as children's.
teacher: {model: "${init_from}", weight: 40.0, sees_originals: true, blend: 0.3}
head: {weight: 0.0}
augmentation:
  mask: 0.33
  tiny: 0.6
  erase: 0.04
  blur: 0.04
  blur_max_sigma: 5.0
  affine: 0.06  # Without it, the model forgets how to bear a poor alignment.
  affine_scale: 0.3
  affine_degrees: 6.0
optimizer: {lr: 1.5e-4, weight_decay: 0.0}
train: {batch_size: 32, max_steps: 1300, frozen: [batchnorm]}
eval: {every_steps: 0}
checkpoint: {every_steps: 250}

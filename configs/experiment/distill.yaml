# @package _global_
# Trains a small, fast network to give a teacher's embeddings. The faces need no labels.
# torchrun --nproc-per-node=2 train.py experiment=distill teacher.model=MODEL data.root=PATH
defaults:
  - override /data: own
  - override /backbone: shallow
  - override /optimizer: muon

name: distill
teacher: {weight: 40.0, blend: 0.9}
head: {weight: 0.0}
backbone: {dropout: 0.0, blocks: [1, 1, 1]}
optimizer: {lr: 0.1, weight_decay: 2.0e-3}
train: {epochs: 60}
eval: {every_steps: 1000}
checkpoint: {every_steps: 500}

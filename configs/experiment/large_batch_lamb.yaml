# @package _global_
# A starting point for millions of identities on 32 or more GPUs. It has no published result.
# sbatch --nodes=4 scripts/slurm.sbatch experiment=large_batch_lamb data.root=PATH
defaults:
  - override /data: own
  - override /backbone: iresnet100
  - override /margin: cosface
  - override /optimizer: lamb

name: large_batch_lamb
margin: {m: 0.4}
head: {sample_rate: 0.2}
optimizer: {lr: 0.01, weight_decay: 0.05}
schedule: {power: 1.0, warmup_epochs: 2}
train: {batch_size: 8192, epochs: 20}

# LAMB, for very large batches.
defaults: [base_adam, _self_]

name: lamb
lr: 0.02
eps: 1.0e-6
weight_decay: 0.01

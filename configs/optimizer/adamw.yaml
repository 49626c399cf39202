# AdamW, which vision transformers need.
defaults: [base_adam, _self_]

name: adamw
lr: 2.0e-3
eps: 1.0e-8
weight_decay: 0.1

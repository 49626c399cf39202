# Low-rank adapters (Hu and others, 2022) train beside frozen weights. Needs the lora extra.
defaults: [base, _self_]

name: lora
rank: 8
alpha: 16.0

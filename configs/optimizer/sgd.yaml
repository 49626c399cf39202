# SGD with momentum, as most published recipes have it.
defaults: [base_sgd, _self_]

lr: 0.04
momentum: 0.9
weight_decay: 5.0e-4

# After the warm-up, the learning rate drops at each milestone.
defaults: [base_step, _self_]

gamma: 0.1

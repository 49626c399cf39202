# After the warm-up, the learning rate falls as a power of the steps that are left.
defaults: [base_polynomial, _self_]

power: 1.0

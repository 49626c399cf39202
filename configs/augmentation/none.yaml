# No augmentation at all.
defaults: [base, _self_]

flip: 0.0

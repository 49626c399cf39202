# Mirroring only, as in the published arcface_torch recipes.
defaults: [base, _self_]

flip: 0.5

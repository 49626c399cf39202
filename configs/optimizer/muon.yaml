# Muon for convolution filters. The other weights and the head take SGD.
defaults: [base_muon, _self_]

lr: 0.1
momentum: 0.9
weight_decay: 2.0e-3
filter_lr_factor: 0.4
filter_decay: 0.1

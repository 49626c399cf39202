# After the warm-up, the learning rate falls along half a cosine wave.
defaults: [base_cosine, _self_]

final_factor: 0.0

defaults: [base_cosine, _self_]

final_factor: 0.0

defaults: [base_step, _self_]

gamma: 0.1

defaults: [base_polynomial, _self_]

power: 1.0

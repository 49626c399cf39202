# ORL people 1 to 30. With this root, eval.sets defaults to people 31 to 40.
defaults: [base, _self_]

root: demo:train

# The backbone's own weights train.
defaults: [base, _self_]

name: none

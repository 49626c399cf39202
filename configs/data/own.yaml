# Needs data.root.
defaults: [base, _self_]

# python train.py [overrides]
# With no overrides, this trains the demo. recognition/config.py describes every key.
defaults:
  - schema
  - _self_
  - data: demo
  - augmentation: flip
  - backbone: small
  - margin: arcface
  - optimizer: sgd
  - schedule: polynomial
  - adapter: none
  - experiment: null

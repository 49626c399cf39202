# python train.py [overrides]
# With no overrides, this trains the demo. recognition/config/ describes every key.
defaults:
  - schema
  - _self_
  - data: demo
  - augmentation: flip
  - backbone: small
  - margin: arcface
  - optimizer: sgd
  - schedule: polynomial
  - pace: plain
  - adapter: none
  - loss: null
  - experiment: null

# Hydra names folders by the time, so nothing would resume. Left empty, they follow output_dir.
hydra:
  run: {dir: ""}
  sweep: {dir: "", subdir: ""}
  # A run has its own config.yaml and metrics.jsonl.
  output_subdir: null
  job_logging: {handlers: {file: {delay: true}}, root: {handlers: [console], level: WARNING}}

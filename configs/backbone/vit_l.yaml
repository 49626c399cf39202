# arcface_torch's large vision transformer.
name: vit_l
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# Stochastic depth, rising from 0 in the first block to this in the last.
drop_path: 0.05
# The share of patches hidden in training.
mask_ratio: 0.05

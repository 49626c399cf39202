# For CPUs. It works at half of image_size.
name: small
embedding_dim: 128
image_size: 112
dropout: 0.3
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# Channels of the stem. Each stage doubles them.
width: 16
# Residual blocks in each stage.
blocks: [2, 2]

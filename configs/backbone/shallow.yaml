# For small sets on CPUs. It works at 88 pixels of 112.
name: shallow
embedding_dim: 128
image_size: 112
dropout: 0.1
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# Channels of the stem. Each stage doubles them.
width: 16
# Residual blocks in each stage.
blocks: [1, 1]

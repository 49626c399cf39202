# arcface_torch's r18: a residual network of 18 layers.
name: iresnet18
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# The first stage's channels. Each later stage doubles them.
width: 64
# Residual blocks in each stage.
blocks: [2, 2, 2, 2]

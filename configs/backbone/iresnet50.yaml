# arcface_torch's r50: a residual network of 50 layers.
name: iresnet50
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# The first stage's channels. Each later stage doubles them.
width: 64
# Residual blocks in each stage.
blocks: [3, 4, 14, 3]

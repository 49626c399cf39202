# arcface_torch's r100: a residual network of 100 layers.
name: iresnet100
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# The first stage's channels. Each later stage doubles them.
width: 64
# Residual blocks in each stage.
blocks: [3, 13, 30, 3]

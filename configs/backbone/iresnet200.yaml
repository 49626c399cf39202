# arcface_torch's r200: a residual network of 200 layers.
name: iresnet200
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# The first stage's channels. Each later stage doubles them.
width: 64
# Residual blocks in each stage.
blocks: [6, 26, 60, 6]

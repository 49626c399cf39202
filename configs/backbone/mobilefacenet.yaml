# arcface_torch's MobileFaceNet, for phones and other small devices.
name: mobilefacenet
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# arcface_torch's mbf_large is scale 4 with blocks [2, 8, 12, 4].
scale: 2
blocks: [1, 4, 6, 2]

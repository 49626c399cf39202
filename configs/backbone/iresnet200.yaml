name: iresnet200
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false

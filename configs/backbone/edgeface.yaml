# EdgeFace, a small hybrid of convolutions and attention. It needs the timm extra.
name: edgeface
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# The size of the network: xxs, xs, s or base.
size: xxs
# Above 0, each linear layer is split in two, with this share of its rank between them.
# The published xs has 0.6, and s has 0.5.
rank_ratio: 0.0
# Whether the last linear layer is split in two as well.
low_rank_head: true

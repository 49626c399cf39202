# Needs the timm extra.
name: edgeface
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# xxs, xs, s or base
size: xxs
# Above 0, each linear layer is split in two, with this share of its rank between them.
# The published xs has 0.6, and s has 0.5.
rank_ratio: 0.0
# Whether that goes for the last layer too.
low_rank_head: true

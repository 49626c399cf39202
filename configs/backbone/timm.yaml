# Any network of the timm library. It needs the timm extra.
name: timm
embedding_dim: 512
image_size: 112
dropout: 0.0
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# A name from timm.list_models(), with or without a tag: convnext_tiny.fb_in22k
model: resnet18
# true downloads timm's weights; a path reads them from a file.
pretrained: false

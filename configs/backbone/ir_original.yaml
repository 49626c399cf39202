# The network of face.evoLVe, FaceX-Zoo and InsightFace_Pytorch. These values are IR-50.
name: ir_original
embedding_dim: 512
image_size: 112
dropout: 0.4
# Recompute activations in the backward pass: less memory, more time.
activation_checkpointing: false
# IR-18 has [2, 2, 2, 2], and IR-101 has [3, 13, 30, 3].
blocks: [3, 4, 14, 3]
# true gives IR-SE.
squeeze_excite: false
# No published network of this kind has bottleneck blocks.
bottleneck: false

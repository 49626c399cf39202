# Drawn images, for benchmarks and for trying a cluster.
defaults: [base, _self_]

synthetic_classes: 1000
synthetic_images: 100000

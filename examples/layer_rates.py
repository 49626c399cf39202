"""Give each stage of an IResNet half the learning rate of the stage after it.

torchrun --standalone --nproc-per-node=2 examples/layer_rates.py output_dir=runs/layers
"""

import sys

import recognition

# From the embedding back to the first convolution. What is not named here keeps optimizer.lr.
STAGES = [["layer4"], ["layer3"], ["layer2"], ["layer1", "conv1", "bn1", "prelu"]]

if __name__ == "__main__":
    factors = [
        f"optimizer.lr_factors.{layer}={0.5**depth}"
        for depth, layers in enumerate(STAGES, start=1)
        for layer in layers
    ]
    recognition.fit("backbone=iresnet18", *factors, *sys.argv[1:])

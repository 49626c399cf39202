"""Whether full-size networks take the same step as ONNX files as they do in PyTorch.

python scripts/checks/onnx_training.py [MODEL...]

Without models, it builds a MobileFaceNet, an EdgeFace, an IResNet and a ViT with random weights.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from recognition.backbones import Backbone, build_backbone
from recognition.data import normalize_images
from recognition.models import as_trainable, load_model, open_model
from recognition.models.onnx.proof import drawn_faces

LARGEST_DIFFERENCE, RELATIVE_STEP = 0.02, 0.01


def built(name: str) -> Backbone:
    """With BatchNorm statistics that fit its weights."""
    torch.manual_seed(0)
    network = build_backbone(name)
    for layer in network.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
    with torch.no_grad():
        for weight in network.parameters():  # An exporter would store equal ones only once.
            weight.add_(0.01 * torch.randn_like(weight) * (weight.dim() == 1))
        network(torch.rand(8, 3, 112, 112) * 2 - 1)
    return network.eval()


def step(network: Backbone, images: Tensor, rate: float | None) -> tuple[Tensor, float]:
    """How a step of SGD moves the embeddings. BatchNorm is frozen, as in fine-tuning."""
    before = network(images)
    targets = torch.randn(before.shape, generator=torch.Generator().manual_seed(0))
    loss = 1 - torch.cosine_similarity(before, targets).mean()
    loss.backward()
    gradients = [weight.grad for weight in network.parameters() if weight.grad is not None]
    rate = rate or RELATIVE_STEP / float(nn.utils.get_total_norm(gradients)) ** 2
    torch.optim.SGD(network.parameters(), rate).step()
    with torch.no_grad():
        return network(images) - before, rate


def main(models: list[str]) -> int:
    images, failures = normalize_images(drawn_faces(112)), 0
    for name in models or ["mobilefacenet", "edgeface", "iresnet18", "vit_t"]:
        network = load_model(name) if models else built(name)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            path = Path(folder, "model.onnx")
            # Unfolded, as BatchNorm within a filter would rescale that filter's step.
            torch.onnx.export(network, (images[:1],), path, dynamo=False, do_constant_folding=False)
            graph = as_trainable(open_model(path, warn=False)).network
        for layer in network.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.requires_grad_(False)
        expected, rate = step(network, images, None)
        difference = float((step(graph, images, rate)[0] - expected).norm() / expected.norm())
        failures += not difference < LARGEST_DIFFERENCE
        print(f"{name}: the two steps differ by {difference:.1e} of their length", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""How fit an aligned face is for recognition, from 0 to 1, for any model.

    quality = sharpness · (¼ + ¾ · steadiness)

Sharpness comes from the pixels, so only a blurred or tiny face is below ¼, whatever the model.
Steadiness is how little the model changes its mind on seeing the mirror image.
"""

import torch
from torch import Tensor
from torch.nn import functional

POOR = 0.25
_SIDE = 56  # Finer detail is mostly noise and JPEG's blocks.
_FULL_DETAIL, _USUAL_DISAGREEMENT = 0.16, 0.02


def quality_of(images: Tensor, straight: Tensor, mirrored: Tensor) -> Tensor:
    """From a model's input, and its embeddings of the images and of their mirror images."""
    sharpness = (_detail(images) / _FULL_DETAIL).clamp(max=1)
    disagreement = (1 - torch.cosine_similarity(straight, mirrored)).clamp(min=0)
    return sharpness * (POOR + (1 - POOR) / (1 + disagreement / _USUAL_DISAGREEMENT))


def _detail(images: Tensor) -> Tensor:
    """The share of the inner face's contrast that is lost at half the resolution."""
    side = min(_SIDE, images.shape[-1])
    grey = functional.adaptive_avg_pool2d(images.mean(dim=1, keepdim=True), side)
    face = grey[..., side * 5 // 28 : side * 25 // 28, side * 3 // 14 : side * 11 // 14]
    coarse = functional.interpolate(functional.avg_pool2d(face, 2), face.shape[2:], mode="bicubic")
    lost = (face - coarse)[..., 2:-2, 2:-2].flatten(1).std(dim=1)
    return lost / (face.flatten(1).std(dim=1) + 1 / 127.5)

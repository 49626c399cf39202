"""How fit an aligned face is for recognition, from 0 to 1, for any model.

    quality = sharpness · (¼ + ¾ · steadiness · colour · eyes)

Sharpness comes from the pixels, so only a blurred or tiny face is below ¼, whatever the model.
Steadiness is how little the model changes its mind on seeing the mirror image. Colour is below 1
for a grey face, and eyes for dark glasses. Both are relative to the face's own brightness.
"""

import torch
from torch import Tensor
from torch.nn import functional

POOR = 0.25
_SIDE = 56  # Finer detail is mostly noise and JPEG's blocks.
_FULL_DETAIL, _USUAL_DISAGREEMENT = 0.16, 0.02
_GREY, _FULL_SATURATION, _BARE_EYES = 0.7, 0.1, 0.9


def quality_of(images: Tensor, straight: Tensor, mirrored: Tensor) -> Tensor:
    """From a model's input, and its embeddings of the images and of their mirror images."""
    side = min(_SIDE, images.shape[-1])
    pixels = (functional.adaptive_avg_pool2d(images, side) + 1) / 2
    face = pixels[..., side * 5 // 28 : side * 25 // 28, side * 3 // 14 : side * 11 // 14]
    lenses = pixels[..., side * 13 // 28 : side * 31 // 56, side // 4 : side * 3 // 4]
    grey, brightness = face.mean(dim=1, keepdim=True), _mean(face) + 1 / 255
    sharpness = (_detail(grey) / _FULL_DETAIL).clamp(max=1)
    saturation = _mean((face - grey).abs()) / brightness
    colour = _GREY + (1 - _GREY) * (saturation / _FULL_SATURATION).clamp(max=1)
    eyes = (_mean(lenses) / brightness / _BARE_EYES).clamp(max=1)
    disagreement = (1 - torch.cosine_similarity(straight, mirrored)).clamp(min=0)
    steadiness = 1 / (1 + disagreement / _USUAL_DISAGREEMENT)
    return sharpness * (POOR + (1 - POOR) * steadiness * colour * eyes)


def _mean(images: Tensor) -> Tensor:
    return images.mean(dim=(1, 2, 3))


def _detail(face: Tensor) -> Tensor:
    """The share of the contrast that is lost at half the resolution."""
    coarse = functional.interpolate(functional.avg_pool2d(face, 2), face.shape[2:], mode="bicubic")
    lost = (face - coarse)[..., 2:-2, 2:-2].flatten(1).std(dim=1)
    return lost / (face.flatten(1).std(dim=1) + 1 / 255)

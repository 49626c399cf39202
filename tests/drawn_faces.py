"""Drawn identities, and a model that tells them apart without training."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from recognition.backbones import build_backbone
from recognition.data import normalize_images
from recognition.models import load_model, save_model

SIZE = 32
TINY = {"name": "small", "image_size": SIZE, "width": 4, "blocks": [1], "embedding_dim": 48}


def draw(person, shot, noise=0.4, size=SIZE):
    """A pattern of the person's own, plus `noise` times a pattern of this shot's."""
    pattern = np.random.default_rng([person]).normal(size=(6, 6, 3))
    pattern += noise * np.random.default_rng([person, shot + 1]).normal(size=(6, 6, 3))
    pixels = (128 + 45 * pattern).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR)


def write_people(folder, people, shots, noise=0.4):
    """Folders of identities. `people` maps a folder's name to a person, or lists persons."""
    people = people if isinstance(people, dict) else {f"p{n:03}": n for n in people}
    for name, person in people.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for shot in shots:
            draw(person, shot, noise).save(folder / name / f"{shot}.png")
    return folder


def write_bitmaps(folder):
    """The set that the stored runs trained on. No encoder's version changes a bitmap's bytes."""
    for person in range(5):
        (folder / f"p{person}").mkdir(parents=True)
        for shot in range(2):
            draw(person, shot, size=16).save(folder / f"p{person}" / f"{shot}.bmp")
    return folder


def smooth_images(count, size, seed=0):
    coarse = torch.randn(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return functional.interpolate(0.35 * coarse, size, mode="bilinear").clamp(-1, 1)


@torch.no_grad()
def settled_backbone(spec, seed=0, images=64):
    """Random weights, with BatchNorm statistics and affine parameters far from their defaults."""
    torch.manual_seed(seed)
    backbone = build_backbone(**spec)
    for parameter in backbone.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    for module in backbone.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = 1.0
    backbone(smooth_images(images, backbone.image_size, seed=99))
    return backbone.eval()


def write_model(folder, spec=TINY, seed=0, images=64):
    folder.mkdir(parents=True, exist_ok=True)
    save_model(folder, settled_backbone(spec, seed, images), spec)
    return folder


@torch.no_grad()
def naive_features(model_path, pictures, flip=True):
    """f(x) + f(mirror x) in float64, one picture at a time."""
    model, rows = load_model(model_path), []
    for picture in pictures:
        pixels = torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1)
        image = normalize_images(pixels)[None]
        rows.append(model(image)[0] + flip * model(image.flip(3))[0])
    return torch.stack(rows).double().numpy()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

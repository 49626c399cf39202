"""Finding which pixels a network wants, without labels.

With the right ones, a face and a spoiled copy of it get nearly the same embedding, and other faces
do not. With the wrong ones, either all faces look alike or the copy is lost.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from recognition.backbones import Backbone, Pixels
from recognition.data import normalize_images
from recognition.errors import InputError
from recognition.models.portraits import portraits

LEVELS = Pixels(mean=(0,) * 3, std=(1,) * 3)
SHARES = Pixels(mean=(0,) * 3, std=(255,) * 3)
_IMAGENET = Pixels(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
_CAFFE = replace(_IMAGENET, std=(1,) * 3)
_RANGES = (Pixels(), SHARES, LEVELS, _IMAGENET, _CAFFE)
CONVENTIONS = [replace(pixels, color_order=order) for pixels in _RANGES for order in ("RGB", "BGR")]

FEWEST_FACES, MOST_FACES, _PORTRAITS = 8, 24, 12
# Under the right pixels, face models lead by over 0.3 on portraits and 0.7 on real faces. Networks
# with random weights lead by under 0.03, which says nothing about their pixels.
_LEAD_ON_PORTRAITS, _LEAD_ON_FACES = 0.1, 0.35
_BEYOND_LUCK = 2.0  # standard errors
_ALL_ALIKE = 0.995  # a mean cosine


def pixels_by_portraits(network: Backbone) -> Pixels:
    first, second = (portraits(_PORTRAITS, network.image_size, sitting) for sitting in (0, 1))
    return _likeliest(network, first, second, _LEAD_ON_PORTRAITS)


def pixels_by_faces(network: Backbone, faces: Tensor) -> Pixels:
    """From aligned faces in uint8, of different people if possible."""
    return _likeliest(network, faces, faces, _LEAD_ON_FACES)


@torch.no_grad()
def gives_all_alike(network: Backbone) -> bool:
    rows = functional.normalize(network(normalize_images(portraits(6, network.image_size))))
    return bool(1 - functional.pdist(rows).square().mean() / 2 > _ALL_ALIKE)


def _likeliest(network: Backbone, faces: Tensor, retakes: Tensor, least_lead: float) -> Pixels:
    """The network's present pixels stay unless others are better beyond luck."""
    present, views = network.pixels, [faces.float(), *_spoiled(retakes.float())]
    other_order = "RGB" if present.color_order == "BGR" else "BGR"
    ranges = [replace(pixels, color_order=present.color_order) for pixels in _RANGES]
    candidates = [present, *(pixels for pixels in ranges if str(pixels) != str(present))]
    leads = [_leads(network, pixels, views) for pixels in candidates]
    # The colour order matters less than the range, so it is tried only with the best two.
    for place in torch.stack(leads).mean(dim=1).topk(2).indices.tolist():
        candidates.append(replace(candidates[place], color_order=other_order))
        leads.append(_leads(network, candidates[-1], views))
    best = max(leads, key=lambda lead: float(lead.mean()))
    if best.mean() <= least_lead:
        return present
    close = [
        (pixels, float(lead.mean()))
        for pixels, lead in zip(candidates, leads, strict=True)
        if (best - lead).mean() <= _BEYOND_LUCK * (best - lead).std() / len(best) ** 0.5
    ]
    if close[0][0] is present:
        return present
    return max(close, key=lambda found: found[1])[0]


def _spoiled(faces: Tensor) -> list[Tensor]:
    """Mirrored and blurred: once darker, and once paler."""
    small = functional.interpolate(faces.flip(3), scale_factor=0.4, mode="bilinear", antialias=True)
    blurred = functional.interpolate(small, faces.shape[2:], mode="bilinear")
    return [0.5 * blurred, 0.6 * blurred + 100]


@torch.no_grad()
def _leads(network: Backbone, pixels: Pixels, views: list[Tensor]) -> Tensor:
    """For each face: its cosine to its own copies, minus that to the others' copies."""
    present, network.pixels = network.pixels, pixels
    try:
        faces, *copies = (functional.normalize(network(view / 127.5 - 1)) for view in views)
    except InputError:  # A wrong range can overflow, and a runtime may object to that.
        return torch.full((len(views[0]),), -1.0)
    finally:
        network.pixels = present
    cosines = faces @ torch.stack(copies).mean(dim=0).T
    own = cosines.diag()
    return (own - (cosines.sum(dim=1) - own) / (len(own) - 1)).nan_to_num(-1.0)

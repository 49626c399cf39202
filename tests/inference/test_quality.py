import pytest
import torch

from recognition.inference.quality import POOR, quality_of

AGREED = torch.ones(1, 4)


def textured(side, seed=0):
    """A sharp patch in the colour of skin, from 0 to 1."""
    grain = torch.rand(1, 1, side, side, generator=torch.Generator().manual_seed(seed))
    return (0.6 + 0.4 * grain) * torch.tensor([0.9, 0.6, 0.5]).view(1, 3, 1, 1)


def quality(face, mirrored=AGREED):
    return quality_of(2 * face - 1, AGREED, mirrored).item()


@pytest.mark.parametrize("side", [32, 112, 224])
@pytest.mark.parametrize("brightness", [1, 0.3])
def test_greyness_dark_glasses_and_doubt_lower_it_but_a_dark_face_does_not(side, brightness):
    face = brightness * textured(side)
    assert quality(face) == pytest.approx(1, abs=0.01)
    assert quality(face.mean(1, keepdim=True).expand_as(face)) == pytest.approx(0.775, abs=0.01)
    assert POOR < quality(face, torch.tensor([[1, 1, 1, 0.0]])) < 0.4
    face[..., side * 2 // 5 : side * 3 // 5, :] *= 0.1
    assert POOR < quality(face) < 0.4


@pytest.mark.parametrize("level", [0.0, 0.5, 1.0])
def test_a_blank_image_has_none(level):
    assert quality(torch.full((1, 3, 112, 112), level)) == pytest.approx(0, abs=1e-3)

from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as reference

from recognition.data import Augmentation
from recognition.data.loading.augmentation import DRAWS_PER_SAMPLE
from recognition.data.loading.sampler import uniform_draws
from recognition.errors import InputError
from tests.data.makers import drawn

PICTURE = drawn(0)
PRESETS = Path(__file__).parents[3] / "configs" / "augmentation"


def applied(draws=(0.5,) * 4, picture=PICTURE, **options):
    return np.asarray(Augmentation(**{"flip": 0} | options).apply(picture, [0, *draws] * 8), int)


def test_operations_equal_torchvisions():
    np.testing.assert_array_equal(applied(flip=1), reference.hflip(PICTURE))
    np.testing.assert_array_equal(applied(grey=1), reference.rgb_to_grayscale(PICTURE, 3))
    expected = reference.adjust_contrast(reference.adjust_brightness(PICTURE, 0.75), 1.25)
    expected = reference.adjust_saturation(expected, 0.5)
    np.testing.assert_array_equal(applied((0.25, 0.75, 0, 0), color=1), expected)
    bilinear = InterpolationMode.BILINEAR
    expected = reference.affine(PICTURE, 5, [2.8, -5.6], 0.95, [0, 0], bilinear)
    np.testing.assert_allclose(applied((0.75, 0.25, 0.75, 0), affine=1), expected, atol=1)
    expected = reference.resize(reference.resize(PICTURE, [22, 22]), [112, 112])
    np.testing.assert_array_equal(applied((0, 0.3, 0.3, 0), low_resolution=1), expected)
    sharp = PICTURE.resize((14, 14)).resize((112, 112), Image.Resampling.NEAREST)
    error = applied(picture=sharp, blur=1, blur_max_sigma=4) - reference.gaussian_blur(sharp, 17, 2)
    assert np.abs(error).mean() < 0.5


@pytest.mark.parametrize(
    ("operation", "filler", "low", "high"), [("crop", 0, 0, 0.8), ("erase", 128, 0.02, 0.25)]
)
def test_rectangles_cover_the_stated_areas_in_place(operation, filler, low, high):
    shares = []
    for draws in uniform_draws(0, "test", np.arange(200), 4).tolist():
        result = applied(draws, **{operation: 1})
        changed = (result != PICTURE).any(2)
        assert (result[changed] == filler).all()
        shares.append(changed.mean())
    assert (min(shares), max(shares)) == pytest.approx((low, high), abs=0.02)


def test_probabilities_hold():
    augmentation, small = Augmentation(flip=0.2), PICTURE.resize((2, 2))
    rows = uniform_draws(0, "test", np.arange(5000), DRAWS_PER_SAMPLE).tolist()
    share = np.mean([augmentation.apply(small, row) != small for row in rows])
    assert share == pytest.approx(0.2, abs=0.02)


@settings(derandomize=True, deadline=None)
@given(
    st.fixed_dictionaries({field.name: st.floats(0, 0.9) for field in fields(Augmentation)}),
    st.lists(st.floats(0, 1, exclude_max=True), min_size=40, max_size=40),
    st.integers(1, 20),
)
def test_any_setting_keeps_the_size_and_the_original(options, draws, side):
    picture = drawn(0, (side, side))
    result = Augmentation(**options).apply(picture, draws)
    assert (result.size, result.mode) == ((side, side), "RGB")
    assert picture == drawn(0, (side, side))


@pytest.mark.parametrize("value", [-0.1, 1.5, float("nan"), "half"])
def test_an_impossible_value_names_its_field(value):
    with pytest.raises(InputError, match=r"augmentation\.crop_min_area"):
        Augmentation(crop_min_area=value)


@pytest.mark.parametrize("name", ["none", "flip", "adaface", "jitter"])
def test_presets_fit_the_schema(name):
    preset = OmegaConf.load(PRESETS / f"{name}.yaml")
    assert preset.pop("defaults") == ["base", "_self_"]
    augmentation = OmegaConf.to_object(OmegaConf.merge(Augmentation, preset))
    assert (augmentation == Augmentation()) == (name == "flip")

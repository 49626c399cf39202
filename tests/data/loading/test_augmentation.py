from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as reference

from recognition.benchmark.head.launches import Counter
from recognition.data import Augmentation, SyntheticDataset, TrainingBatches
from recognition.data.images import to_tensor
from recognition.data.loading.augmentation import DRAWS_PER_SAMPLE, BatchChanges
from recognition.data.loading.sampler import uniform_draws
from recognition.errors import InputError
from tests.data.makers import drawn

PICTURE = drawn(0)
EVERYTHING = Augmentation(
    **dict.fromkeys(("affine", "crop", "low_resolution", "blur", "color", "grey", "erase"), 0.6)
)
PRESETS = Path(__file__).parents[3] / "configs" / "augmentation"


def augmented(augmentation, picture, draws):
    picture = reference.hflip(picture) if augmentation.flips(draws) else picture
    images = to_tensor(picture)[None]
    changes = BatchChanges.plan(augmentation, [draws], images, pin_memory=False)
    return changes.apply(images)[0].permute(1, 2, 0).numpy().astype(int)


def applied(draws=(0.5,) * 4, picture=PICTURE, **options):
    return augmented(Augmentation(**{"flip": 0} | options), picture, [0, *draws] * 10)


def test_a_mask_covers_the_mouth_and_spares_the_eyes_and_a_tiny_face_loses_its_detail():
    noise = np.random.default_rng(0).integers(256, size=(112, 112, 3), dtype=np.uint8)
    for draw in (0.1, 0.5, 0.9):
        changed = (applied([draw] * 4, Image.fromarray(noise), mask=1, tiny=1) != noise).any(axis=2)
        assert (changed[:53].any(), changed[85:100, 44:68].all()) == (False, True)
        assert applied([draw] * 4, Image.fromarray(noise), tiny=1).std() < noise.std() / 3


@pytest.mark.parametrize("flip", [0, 1])
def test_operations_equal_torchvisions(flip):
    sharp = PICTURE.resize((14, 14)).resize((112, 112), Image.Resampling.NEAREST)
    colored = reference.adjust_contrast(reference.adjust_brightness(sharp, 0.75), 1.25)
    moved = reference.affine(sharp, 5, [2.8, -5.6], 0.95, [0, 0], InterpolationMode.BILINEAR)
    shrunk = reference.resize(reference.resize(sharp, [22, 22]), [112, 112])
    for options, draws, expected in (
        ({"grey": 1}, (0,) * 4, reference.rgb_to_grayscale(sharp, 3)),
        ({"color": 1}, (0.25, 0.75, 0, 0), reference.adjust_saturation(colored, 0.5)),
        ({"affine": 1}, (0.75, 0.25, 0.75, 0), moved),
        ({"low_resolution": 1}, (0, 0.3, 0.3, 0), shrunk),
        ({"blur": 1, "blur_max_sigma": 4}, (0.5,) * 4, reference.gaussian_blur(sharp, 17, 2)),
    ):
        found = applied(draws, sharp, flip=flip, **options)[:, :: -1 if flip else 1]
        # Pillow rounds down after each operation.
        assert np.abs(found - expected).mean() < 1.5 < 4 < np.abs(found - sharp).mean(), options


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
    rows = uniform_draws(0, "test", np.arange(5000), DRAWS_PER_SAMPLE).tolist()
    share = np.mean(list(map(Augmentation(flip=0.2).flips, rows)))
    assert share == pytest.approx(0.2, abs=0.02)


@settings(derandomize=True, deadline=None)
@given(
    st.fixed_dictionaries({field.name: st.floats(0, 0.9) for field in fields(Augmentation)}),
    st.lists(
        st.floats(0, 1, exclude_max=True), min_size=DRAWS_PER_SAMPLE, max_size=DRAWS_PER_SAMPLE
    ),
    st.integers(1, 20),
)
def test_any_setting_keeps_the_size_and_the_original(options, draws, side):
    picture = drawn(0, (side, side))
    assert augmented(Augmentation(**options), picture, draws).shape == (side, side, 3)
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


def batch_at_step_3(augmentation, **options):
    dataset = SyntheticDataset(50, 10, 32)
    options |= {"batch_size": 12, "image_size": 32, "augmentation": augmentation, "seed": 4}
    return next(TrainingBatches(dataset, **options).starting_at(3))


def test_the_loader_only_flips_and_a_sample_does_not_depend_on_its_batch():
    whole, cpu = batch_at_step_3(EVERYTHING), torch.device("cpu")
    assert torch.equal(whole.images, batch_at_step_3(Augmentation()).images)
    parts = [batch_at_step_3(EVERYTHING, rank=rank, world_size=12).on(cpu) for rank in range(12)]
    found = whole.on(cpu).images.int()
    assert (torch.cat([part.images for part in parts]) - found).abs().max() <= 1
    assert (found - whole.images).abs().float().mean() > 20


@pytest.mark.parametrize(
    ("augmentation", "limit"),
    [
        (Augmentation(affine=0.8, color=0.8, grey=0.2, erase=0.5), 25),
        (EVERYTHING, 40),
    ],
)
def test_a_batch_takes_few_launches_and_no_wait(augmentation, limit):
    batch = batch_at_step_3(augmentation)
    with Counter() as counter:
        batch.on(torch.device("meta"))
    assert 10 < len(counter.launches) <= limit
    assert not counter.waits

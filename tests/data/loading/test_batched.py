"""Batched augmentation against Pillow's, which test_augmentation.py holds against torchvision."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from recognition.benchmark.head.counting import Counter
from recognition.data import Augmentation, SyntheticDataset, TrainingBatches
from recognition.data.images import to_tensor
from recognition.data.loading.augmentation import DRAWS_PER_SAMPLE
from recognition.data.loading.batched import BatchChanges
from recognition.data.loading.sampler import uniform_draws
from tests.data.makers import drawn

NAMES = ("affine", "crop", "low_resolution", "blur", "color", "grey", "erase")
EVERYTHING = Augmentation(**dict.fromkeys(NAMES, 0.6), batched=True)
DRAWS = uniform_draws(0, "test", np.arange(24), DRAWS_PER_SAMPLE).tolist()


def each_apart(augmentation):
    blocks = (
        drawn(n).resize((8, 8)).resize((112, 112), Image.Resampling.NEAREST) for n in range(24)
    )
    pictures = map(augmentation.apply, blocks, DRAWS)
    return torch.stack(list(map(to_tensor, pictures)))


@pytest.mark.parametrize("names", [*zip(NAMES), NAMES], ids=str)
def test_each_image_changes_as_it_does_alone(names):
    augmentation = Augmentation(**dict.fromkeys(names, 0.6), batched=True)
    flipped, expected = each_apart(augmentation), each_apart(replace(augmentation, batched=False))
    found = BatchChanges.plan(augmentation, DRAWS, 112, pin_memory=False).apply(flipped)
    errors, effects = (
        (own.int() - expected).abs().float().mean((1, 2, 3)) for own in (found, flipped)
    )
    # Pillow rounds down after each operation.
    assert errors.max() <= {("crop",): 0, ("erase",): 0, NAMES: 4}.get(names, 2)
    assert errors.sum() <= 0.35 * effects.sum() > 0
    assert not errors[[not augmentation.chosen(own).keys() & set(names) for own in DRAWS]].any()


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
        (Augmentation(affine=0.8, color=0.8, grey=0.2, erase=0.5, batched=True), 25),
        (EVERYTHING, 40),
    ],
)
def test_a_batch_takes_few_launches_and_no_wait(augmentation, limit):
    batch = batch_at_step_3(augmentation)
    with Counter() as counter:
        batch.on(torch.device("meta"))
    assert 10 < len(counter.launches) <= limit
    assert not counter.waits

from contextlib import closing

import numpy as np
import torch
from PIL import Image

from recognition.data import Augmentation, TrainingBatches, open_dataset
from recognition.data.loading.sampler import DRAWS_PER_BLEND, blend
from tests.drawn_faces import write_people


def test_each_pixel_of_a_blend_is_a_mean_of_the_faces_pixels():
    red, green = (Image.new("RGB", (24, 24), color) for color in ("red", "lime"))
    shares = []
    for draws in np.random.default_rng(0).random((200, DRAWS_PER_BLEND)).tolist():
        pixels = np.asarray(blend(red, lambda _: green, draws), int)
        assert np.abs(pixels.sum(2) - 255).max() <= 2
        shares.append(pixels[..., 1].mean() / 255)
    assert 0.1 < min(shares) < 0.4 < 0.6 < max(shares) < 0.9


def test_blends_depend_only_on_the_seed_and_the_sample(tmp_path):
    dataset = open_dataset(write_people(tmp_path, range(20), range(2)))

    def images(share, **split):
        plain = {"image_size": 32, "augmentation": Augmentation(), "seed": 0}
        loader = TrainingBatches(dataset, batch_size=200, blend=share, **plain, **split)
        with closing(loader.starting_at(3)) as batches:
            return next(batches).images

    whole = images(0.75)
    parts = [images(0.75, rank=rank, world_size=3, workers=rank) for rank in range(3)]
    assert torch.equal(torch.cat(parts), whole)
    assert 130 < (whole != images(0)).flatten(1).any(1).sum() < 170
